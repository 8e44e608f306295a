strategy: bfd_split
