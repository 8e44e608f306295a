"""General prompts, for measuring drift from the base model and for replay. The two shipped sets are model-written."""
