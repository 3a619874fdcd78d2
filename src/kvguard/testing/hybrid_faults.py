"""The injector's faults in a hybrid model's second pool."""

from typing import Any

import torch

from kvguard.testing.faults import Fault


def strike_window(fault: Fault, allocator: Any, slot: int, other_slots: torch.Tensor) -> int:
    """Inject a fault at the window slot that `slot` maps to, and return the window page concerned."""
    mapping, size = allocator.full_to_swa_index_mapping, allocator.page_size
    page: int = int(mapping[slot]) // size
    match fault.kind:
        case "foreign_window":
            page = int(mapping[other_slots[-1]]) // size
            mapping[slot] = page * size + slot % size
        case "window_index":
            mapping[slot] = fault.value
        case "window_freed":
            windows = allocator.swa_attn_allocator
            windows.free_page_ids(mapping.new_tensor([page]))
            if size == 1:
                windows.free_pages = windows.free_pages.roll(1)
    return page


def strike_state(fault: Fault, scheduler: Any, batch: Any, index: int, other_row: int) -> int:
    """Inject a fault into a request's Mamba state, and return the slot concerned."""
    rows, row = batch.req_to_token_pool, batch.reqs[index].kv.req_pool_idx
    table = rows.req_index_to_mamba_index_mapping
    slot = int(table[other_row if fault.other else row])
    match fault.kind:
        case "foreign_state":
            table[row] = slot
        case "state_index":
            table[row] = fault.value
        case "foreign_checkpoint":
            batch.mamba_cow_src_indices[batch.mamba_cow_dst_indices == table[row]] = slot
        case "foreign_save" if batch.forward_mode.is_decode() and not batch.spec_algorithm.is_none():
            rows.req_index_to_mamba_ping_pong_track_buffer_mapping[row] = slot
        case "foreign_save":
            batch.mamba_track_indices[index] = slot
        case "foreign_draft_states":
            backend = scheduler.tp_worker.model_runner.attn_backend.linear_attn_backend
            backend.verify_intermediate_state_indices[index] = (index - 1) % len(batch.reqs)
        case "state_freed":
            rows.mamba_allocator.free(table.new_tensor([slot], dtype=torch.int64))
            rows.mamba_allocator.free_slots = rows.mamba_allocator.free_slots.roll(1)
    return slot
