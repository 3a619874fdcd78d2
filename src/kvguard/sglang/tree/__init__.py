"""SGLang's radix cache under a policy: shares, public prefixes, expiry and the order of eviction."""
