# Envoy before a fleet: what src/kvguard/edge/nginx.conf does. Set the addresses, and add your TLS settings.
static_resources:
  listeners:
    - address:
        socket_address: { address: 127.0.0.1, port_value: 8080 }
      # The largest body. The Lua filter holds it in memory, to look for cache_salt.
      per_connection_buffer_limit_bytes: 33554432
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: kvguard
                stream_idle_timeout: 600s
                route_config:
                  virtual_hosts:
                    - name: fleet
                      domains: ["*"]
                      typed_per_filter_config:
                        envoy.filters.http.cors:
                          "@type": type.googleapis.com/envoy.extensions.filters.http.cors.v3.CorsPolicy
                          allow_origin_string_match: [{ safe_regex: { regex: ".*" } }]
                          allow_methods: GET, POST, PUT
                          allow_headers: "*"
                      routes:
                        - match: { safe_regex: { regex: "/v1/(chat/completions|completions|embeddings)" } }
                          route: { cluster: router, timeout: 0s }
                        - match: { prefix: / }
                          route:
                            cluster: replicas
                            timeout: 0s
                            hash_policy: [{ header: { header_name: x-smg-routing-key } }]
                http_filters:
                  - name: envoy.filters.http.cors
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.cors.v3.Cors
                  - name: envoy.filters.http.ext_authz
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthz
                      failure_mode_allow: false
                      status_on_error: { code: ServiceUnavailable }
                      # An identity hook may read any header.
                      allowed_headers: { patterns: [{ safe_regex: { regex: "[^:].*" } }] }
                      http_service:
                        server_uri: { uri: "http://edge", cluster: edge, timeout: 15s }
                        path_prefix: /envoy
                        authorization_response:
                          allowed_upstream_headers:
                            patterns: [{ exact: authorization }, { exact: x-smg-routing-key }]
                  - name: envoy.filters.http.lua
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
                      default_source_code:
                        inline_string: |
                          -- Only these headers go on. So no client can name a replica or a rank.
                          local passed = {
                            ["authorization"] = true, ["x-smg-routing-key"] = true, ["content-type"] = true,
                            ["content-length"] = true, ["origin"] = true, ["traceparent"] = true,
                            ["x-forwarded-proto"] = true,
                          }

                          function envoy_on_request(handle)
                            local dropped = {}
                            for name in pairs(handle:headers()) do
                              if not passed[name] and name:sub(1, 1) ~= ":" then table.insert(dropped, name) end
                            end
                            for _, name in ipairs(dropped) do handle:headers():remove(name) end
                            -- With this mark, the server refuses a request whose cache_salt the router dropped.
                            local body = handle:body()
                            local text = body and body:getBytes(0, body:length()) or ""
                            if text:find('"cache_salt"%s*:%s*"[^"]') or text:find('"cache_salt"%s*:%s*%[%s*[^%s%]]') then
                              local headers = handle:headers()
                              headers:replace("authorization", headers:get("authorization") .. "~salted")
                            end
                          end

                          function envoy_on_response(handle)
                            local headers = handle:headers()
                            -- A router's own errors quote the replica's address.
                            local hide = headers:get("x-smg-error-code") and tonumber(headers:get(":status")) >= 500
                            for _, name in ipairs({"x-smg-routed-worker-id", "x-smg-cache-trace", "x-smg-error-code"}) do
                              headers:remove(name)
                            end
                            if hide then
                              headers:remove("content-length")
                              handle:body(true):setBytes(
                                '{"error": {"type": "api_error", "message": "the request failed in the fleet; send it again"}}')
                            end
                          end
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                      suppress_envoy_headers: true
  clusters:
    - name: edge
      type: STRICT_DNS
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: { http_protocol_options: {} }
          common_http_protocol_options: { idle_timeout: 60s }
      load_assignment:
        cluster_name: edge
        endpoints:
          - lb_endpoints:
              - endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 30100 } } }
    - name: router
      type: STRICT_DNS
      load_assignment:
        cluster_name: router
        endpoints:
          - lb_endpoints:
              - endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 30200 } } }
    - name: replicas
      type: STRICT_DNS
      lb_policy: RING_HASH
      common_lb_config: { healthy_panic_threshold: { value: 0 } }
      # SGLang closes a connection that has been idle for 5 seconds.
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: { http_protocol_options: {} }
          common_http_protocol_options: { idle_timeout: 2s }
      health_checks:
        - timeout: 5s
          interval: 2s
          no_traffic_interval: 2s
          unhealthy_threshold: 2
          healthy_threshold: 1
          http_health_check: { path: /ready }
      load_assignment:
        cluster_name: replicas
        endpoints:
          - lb_endpoints:
              - endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 30001 } } }
              - endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 30002 } } }
