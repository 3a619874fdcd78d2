"""The rules for serving tenants' requests. Nothing here imports torch or SGLang.

identity/   From an API key to a tenant, a namespace and a ticket. It keeps no state between requests.
tenancy     One HTTP process's state: the policy in force, and the requests that run under it.
calls       One call of the model: its ids, its place under the tenant's limit, and its tickets.
asgi/       The middleware that every HTTP request passes, and the routes that it answers itself.
bounds/     Bounds on what a request may hold.
fairness/   Fair service between tenants.
engine      All that this package asks of the inference engine, as protocols.
"""
