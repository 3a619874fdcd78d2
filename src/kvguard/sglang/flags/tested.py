"""Which test runs each kind of model with each feature. tests/server/test_preflight.py holds it true."""

COLUMNS = (
    "Tensor parallel",
    "Attention data parallel",
    "Pipeline parallel",
    "Decode context parallel",
    "Speculation",
    "HiCache",
    "Disaggregation",
)
REFUSED, NOT_RUN = "refused", "not run"

_PAIRS, _TIERS = "disaggregation_layouts.py", "test_combinations.py glm"
_HYBRID_TIERS = "test_hybrid_tiers.py"
_REPLICAS, _SPARSE = "test_hybrid_replicas.py", "test_sparse_pools.py"

RUNS: dict[str, tuple[str, ...]] = {
    "MHA and GQA": (
        *("test_parallelism.py", NOT_RUN, "test_pipeline.py two_stages", NOT_RUN),
        *("test_models.py eagle", "test_hicache.py", "disaggregation_pair.py"),
    ),
    "MLA": (
        *(f"{_PAIRS} kimi", "test_attention_parallelism.py", NOT_RUN, "test_context_parallelism.py mla"),
        *(NOT_RUN, NOT_RUN, f"{_PAIRS} kimi"),
    ),
    "Sparse MLA": (f"{_PAIRS} glm", _TIERS, REFUSED, REFUSED, _TIERS, _TIERS, f"{_PAIRS} glm"),
    "Sliding windows": (
        *(NOT_RUN, f"{_REPLICAS} windows", REFUSED, REFUSED),
        *("test_models.py eagle3", f"{_HYBRID_TIERS} windows", f"{_PAIRS} windows"),
    ),
    "Mamba": (
        *("test_pipeline.py mamba", f"{_REPLICAS} states", "test_pipeline.py mamba"),
        *("test_context_parallelism.py mamba", "test_speculation.py nextn"),
        *(f"{_HYBRID_TIERS} mamba", f"{_PAIRS} mamba"),
    ),
    "MiniMax M3": (NOT_RUN, NOT_RUN, REFUSED, REFUSED, NOT_RUN, REFUSED, REFUSED),
    "DeepSeek V4": (
        *(NOT_RUN, f"{_SPARSE} v4_replicas", REFUSED, REFUSED),
        *(f"{_SPARSE} v4_eagle", REFUSED, REFUSED),
    ),
}
"""A cell for each column. A run is a file of tests/deployments, and its case if it has several."""
