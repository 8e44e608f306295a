"""One attention interface over `cu_seqlens`, and its three back ends."""
