strategy: bfd
