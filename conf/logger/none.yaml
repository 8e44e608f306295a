# metrics.jsonl, the report and the entries of `loggers` stay.
name: none
