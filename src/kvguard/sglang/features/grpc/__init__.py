"""`--grpc-mode`: the service `SglangScheduler`, in front of the HTTP app.

The request manager of SGLang's own gRPC server bypasses the tokenizer manager, and with it every check of
kvguard's and most of SGLang's. So it does not run. Each call becomes a request to the HTTP app in the same
process, where it passes the same middleware as any other.
"""
