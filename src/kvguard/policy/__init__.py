"""The policy: who the tenants are, and which requests may share cached KV. Needs neither torch nor SGLang."""

from kvguard.policy.keyring import Keyring
from kvguard.policy.keys import Caller, generate_key, key_digest
from kvguard.policy.namespace import Namespace, Scope
from kvguard.policy.policy import Policy
from kvguard.policy.prefixes import PublicPrefix
from kvguard.policy.tenants import CacheSettings, Tenant
from kvguard.policy.watcher import PolicyWatcher

__all__ = [
    "CacheSettings",
    "Caller",
    "Keyring",
    "Namespace",
    "Policy",
    "PolicyWatcher",
    "PublicPrefix",
    "Scope",
    "Tenant",
    "generate_key",
    "key_digest",
]
