"""Who may call each route. A route that is not listed is closed to everyone."""

import os
import re
from dataclasses import dataclass
from typing import Any, Literal

from kvguard.serving.refusals import Dialect

Access = Literal["anyone", "tenant", "metrics", "admin", "nobody"]


@dataclass(frozen=True, slots=True)
class Route:
    path: str
    """As SGLang declares it, with `{placeholders}`. It never holds a client's text, so it may be logged."""
    access: Access
    dialect: Dialect = "native"
    runs_model: bool = False
    raw: bool = False
    """The client writes SGLang's request object itself, with the fields that other routes compute."""
    aborts: bool = False
    """It hands a client's id to `abort_request`."""
    admin_too: bool = False
    """A tenant's route that an admin key may use as well."""
    needs_user: bool = True
    """Whether user scope demands a user here. Look-ups need none, since they touch no cache and no id."""
    counts_tokens: bool = False
    """It only tokenizes or detokenizes, so its text may be longer than the context."""
    batch: tuple[str, ...] = ()
    """The fields of its body that may hold several prompts."""
    salts_items: bool = False
    """It passes on a list in `cache_salt`, one for each prompt."""
    strict: bool = False
    """SGLang refuses unknown fields here, so those that only kvguard reads are taken out of the body."""
    takes_form: bool = False
    """Its body is a form, and not JSON."""


def _model(dialect: Dialect, *paths: str, **traits: Any) -> list[Route]:
    return [Route(path, "tenant", dialect, runs_model=True, **traits) for path in paths]


def _look_up(dialect: Dialect, *paths: str, **traits: Any) -> list[Route]:
    return [Route(path, "tenant", dialect, needs_user=False, **traits) for path in paths]


def _each(access: Access, paths: str) -> list[Route]:
    return [Route(path, access) for path in paths.split()]


_from_env = os.environ.get
"""SGLang lets these variables move a route to another path."""

_LISTED = [
    *_model("native", "/generate", raw=True, batch=("text", "input_ids"), salts_items=True),
    *_model("native", "/encode", "/classify", raw=True, batch=("text", "input_ids")),
    *_model("native", _from_env("AIP_PREDICT_ROUTE", "/vertex_generate"), raw=True, batch=("instances",)),
    *_model("openai", "/v1/completions", batch=("prompt",), salts_items=True),
    *_model("openai", "/v1/chat/completions", "/invocations", salts_items=True),
    *_model("openai", "/v1/embeddings", "/v1/classify", batch=("input",)),
    *_model("openai", "/v1/score", batch=("items",)),
    *_model("openai", "/v1/rerank", batch=("documents",)),
    *_model("openai", "/v1/decisions", "/v1/systemone", batch=("questions",), strict=True),
    *_model("openai", "/v1/audio/transcriptions", takes_form=True),
    *_model("responses", "/v1/responses"),
    *_model("anthropic", "/v1/messages"),
    *_model("ollama", _from_env("SGLANG_OLLAMA_CHAT_ROUTE", "/api/chat")),
    *_model("ollama", _from_env("SGLANG_OLLAMA_GENERATE_ROUTE", "/api/generate")),
    *_model("cohere", "/v2/embed", batch=("texts", "inputs")),
    # These act on a tenant's own ids.
    *_each("tenant", "/open_session /close_session"),
    Route("/abort_request", "tenant", aborts=True, admin_too=True),
    Route("/v1/responses/{response_id}", "tenant", "responses"),
    Route("/v1/responses/{response_id}/cancel", "tenant", "responses", aborts=True),
    # What client libraries ask beside inference. None reads any state that a request leaves behind.
    *_look_up("openai", "/v1/models", "/v1/models/{model:path}", admin_too=True),
    *_look_up("openai", "/v1/tokenize", "/tokenize", counts_tokens=True, batch=("prompt",)),
    *_look_up("openai", "/v1/detokenize", "/detokenize", counts_tokens=True, batch=("tokens",)),
    *_look_up("anthropic", "/v1/messages/count_tokens", counts_tokens=True),
    *_look_up("ollama", _from_env("SGLANG_OLLAMA_TAGS_ROUTE", "/api/tags")),
    *_look_up("ollama", _from_env("SGLANG_OLLAMA_SHOW_ROUTE", "/api/show")),
    *_look_up("native", _from_env("SGLANG_OLLAMA_ROOT_ROUTE", "/"), admin_too=True),
    *_look_up("native", "/model_info", "/get_model_info", admin_too=True),
    # They take no input, and answer with a status alone.
    *_each("anyone", "/health /health_generate /ready /ping"),
    *_each("metrics", "/metrics /kvguard/status"),
    *_each(
        "admin",
        """
        /kvguard/purge /server_info /get_server_info /v1/loads /flush_cache
        /set_internal_state /configure_logging /set_trace_level /freeze_gc /slow_down
        /pause_generation /continue_generation /start_profile /stop_profile
        /hicache/storage-backend/clear /get_hicache_l3_cache_layout
        /start_expert_distribution_record /stop_expert_distribution_record /dump_expert_distribution_record
        /load_lora_adapter /load_lora_adapter_from_tensors /unload_lora_adapter
        /update_weights_from_disk /update_weights_from_tensor /update_weights_from_distributed
        /update_weights_from_ipc /update_weight_version /begin_weight_update /end_weight_update
        /plugin_weight_update /init_weights_update_group /destroy_weights_update_group
        /get_weights_by_name /weights_checker /init_weights_send_group_for_remote_instance
        /send_weights_to_remote_instance /get_remote_instance_transfer_engine_info
        /remote_instance_transfer_engine_info /parse_function_call /separate_reasoning
        /docs /docs/oauth2-redirect /redoc /openapi.json
        """,
    ),
    # Each would switch on, in a running server, something that the start refuses or never checked.
    *_each(
        "nobody",
        """
        /v1/realtime /hicache/storage-backend /unified-cache/external-linker /pd_role_switch /dumper/{method}
        /add_external_corpus /remove_external_corpus /list_external_corpora
        /scale_elastic_ep /is_scaling_elastic_ep /checkpoint/prepare /checkpoint/restore /checkpoint/status
        /release_memory_occupation /resume_memory_occupation
        """,
    ),
]

ROUTES = {route.path: route for route in _LISTED}
UNLISTED = Route("(unlisted)", "nobody", needs_user=False)
WARMUP_PATHS = ("/model_info", "/freeze_gc")
"""What SGLang's warm-up calls, beside the routes that run the model."""

# SGLang labels its own metrics with a request's method, and with its path if no route takes that method.
# So that a client cannot invent labels, only these methods pass, and each pattern only with its own.
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS"})
_PATTERNS = (
    ("GET", re.compile(r"/v1/responses/[^/]+"), "/v1/responses/{response_id}"),
    ("POST", re.compile(r"/v1/responses/[^/]+/cancel"), "/v1/responses/{response_id}/cancel"),
    ("GET", re.compile(r"/v1/models/.+"), "/v1/models/{model:path}"),
    ("GET", re.compile(r"/metrics/"), "/metrics"),
    ("POST", re.compile(r"/dumper/[^/]+"), "/dumper/{method}"),
)


def find_route(method: str, path: str, root_path: str = "") -> Route:
    if method not in _METHODS:
        return UNLISTED
    if root_path and path.startswith(root_path + "/"):
        path = path[len(root_path) :]
    if route := ROUTES.get(path):
        return route
    for only, pattern, name in _PATTERNS:
        if method == only and pattern.fullmatch(path):
            return ROUTES[name]
    return UNLISTED
