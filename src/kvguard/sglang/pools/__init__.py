"""SGLang's KV pools as `kvguard.pages` sees them: where their pages are, and how they are allocated."""
