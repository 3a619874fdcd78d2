"""Rules for serving tenants' requests that need neither torch nor SGLang."""
