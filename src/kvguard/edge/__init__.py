"""What nginx or Envoy asks about each request to a fleet (G13). Needs neither torch nor SGLang.

`decisions` says who may pass, `app` speaks the two proxies' protocols, and `nginx.conf` is the proxy's half.
"""
