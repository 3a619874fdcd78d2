import functools
from collections import OrderedDict
from types import SimpleNamespace

import torch
import transformers
from sglang.srt.constrained.base_grammar_backend import BaseGrammarBackend
from sglang.srt.constrained.grammar_manager import GrammarManager
from sglang.srt.constrained.xgrammar_backend import XGrammarGrammarBackend
from sglang.srt.entrypoints.openai import parallel_prompt_encode as encoding
from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
from sglang.srt.managers import mm_schedule
from sglang.srt.mem_cache.multimodal_cache import EmbeddingResult
from sglang.srt.multimodal.cache.preprocess_cache import MultimodalPreprocessCache
from sglang.srt.sampling.sampling_params import SamplingParams

from kvguard.sglang.http import caches as http_caches
from kvguard.sglang.scheduler import caches
from kvguard.testing import tiny_model


def hook(monkeypatch, holder, name, around):
    original = getattr(holder, name)
    monkeypatch.setattr(
        holder, name, functools.wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs))
    )


def test_a_compiled_grammar_serves_only_its_namespace(monkeypatch):
    """SGLang reports no grammar hits, so this runs its grammar manager outside a scheduler."""

    def hit(salt):
        req = SimpleNamespace(
            sampling_params=SamplingParams(regex="(yes|no)"),
            cache_salt=salt,
            origin_input_ids=[5],
            require_reasoning=False,
        )
        compiling = manager.process_req_with_grammar(req)
        if compiling:
            backend.set_cache(req.grammar_key, req.grammar.result())
            assert salt not in repr(req.grammar_key)
        return not compiling

    backend = XGrammarGrammarBackend(
        transformers.AutoTokenizer.from_pretrained(tiny_model()), vocab_size=49152
    )
    monkeypatch.setattr(f"{GrammarManager.__module__}.move", lambda *_: None, raising=False)  # 1.0's queue
    manager = GrammarManager.__new__(GrammarManager)
    manager.grammar_backend, manager.grammar_queue = backend, []
    salts = ("first", "first", "second", "second")
    assert [hit(salt) for salt in salts] == [False, True, True, True]
    assert backend.grammar_compiler.get_cache_size_bytes() > 0

    caches.init_grammar_manager(lambda _: None, manager)
    hook(monkeypatch, GrammarManager, "process_req_with_grammar", caches.process_req_with_grammar)
    hook(monkeypatch, BaseGrammarBackend, "get_cached_or_future_value", caches.get_cached_grammar)
    assert [hit(salt) for salt in salts] == [False, True, False, True]
    assert backend.grammar_compiler.get_cache_size_bytes() == 0

    monkeypatch.setattr(caches, "MAX_GRAMMARS", 3)
    for number in range(8):
        hit(f"user {number}")
        assert len(backend.cache) <= 3


def test_the_media_caches_keep_nothing(monkeypatch):
    def keeps_an_embedding():
        return mm_schedule.embedding_cache.set(1, EmbeddingResult(embedding=torch.ones(4)))

    monkeypatch.setattr(mm_schedule, "embedding_cache", None)
    mm_schedule.init_mm_embedding_cache(2**20)
    assert keeps_an_embedding()
    caches.init_embedding_cache(mm_schedule.init_mm_embedding_cache, 2**20)
    assert not keeps_an_embedding()
    decoded = MultimodalPreprocessCache(max_size_bytes=2**20)
    assert decoded.enabled
    http_caches.init_preprocess_cache(MultimodalPreprocessCache.__init__, decoded, max_size_bytes=2**20)
    assert not decoded.enabled


def test_no_tokenized_message_is_kept(monkeypatch):
    def kept():
        backend = transformers.AutoTokenizer.from_pretrained(tiny_model())._tokenizer
        encoder = encoding._SegmentEncoder((backend, 0, None, None, None))
        assert encoder.encode(["The password is plum."]) == backend.encode("The password is plum.").ids
        return list(encoder.cache)

    assert kept() == ["The password is plum."]
    monkeypatch.setattr(encoding, "_SEGMENT_CACHE_MAX_ENTRY_TOKENS", encoding._SEGMENT_CACHE_MAX_ENTRY_TOKENS)
    hook(monkeypatch, encoding._SegmentEncoder, "__init__", http_caches.init_segment_encoder)
    assert kept() == []


def test_no_rendered_conversation_is_kept():
    serving = OpenAIServingChat.__new__(OpenAIServingChat)
    serving.tokenizer_manager = SimpleNamespace(
        tokenizer=transformers.AutoTokenizer.from_pretrained(tiny_model())
    )
    serving._chat_template_cache, serving._prompt_text_round_trip_is_lossy = OrderedDict(), True
    render, messages = serving._render_and_encode_chat_template, [{"role": "user", "content": "plum"}]
    options = {"tools": None, "template_kwargs": {}, "encode_kwargs": {}, "use_cache": True}
    guarded, _ = http_caches.render_chat_template(render, messages, **options)
    assert not serving._chat_template_cache
    assert render(messages, **options)[0] == guarded
    assert serving._chat_template_cache
