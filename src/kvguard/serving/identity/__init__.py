"""From an API key to a ticket (G1, G2), and the keyed ids (G8).

In order: `headers` reads the credentials, `callers` finds their tenant (by key, by `tokens` or by the `hook`)
and makes a request `context`, and `tickets` derives the namespace.
 All of it needs only a `Policy`, so it also works outside a server.
"""
