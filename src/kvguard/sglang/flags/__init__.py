"""Which of SGLang's server arguments kvguard accepts."""
