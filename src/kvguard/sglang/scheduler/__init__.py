"""kvguard inside SGLang's scheduler process: admission, the radix cache and the page checks."""
