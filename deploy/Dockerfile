# One image for replicas, the edge and the router. Build it from the repository's root:
#   docker build -f deploy/Dockerfile -t kvguard:0.2.0 .
# The base must hold one of the SGLang versions in docs/support.md, or the server refuses to start.
ARG SGLANG_IMAGE=lmsysorg/sglang:v0.5.23
FROM ${SGLANG_IMAGE}

COPY pyproject.toml README.md LICENSE /opt/kvguard/
COPY src /opt/kvguard/src
COPY kernels /opt/kvguard/kernels
# The image's SGLang and torch satisfy kvguard's requirements, so pip leaves them as they are.
RUN python3 -m pip install --no-cache-dir /opt/kvguard sglang-router==0.3.2 smg==1.13.0 \
    && kvguard --version

ENTRYPOINT ["kvguard"]
CMD ["--help"]
