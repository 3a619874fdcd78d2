"""Prefill and decode on separate servers, where one server writes straight into the other's pages."""
