"""What each worker has cached: block keys, and the index that KV events keep current."""
