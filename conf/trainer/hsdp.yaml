strategy: hsdp
