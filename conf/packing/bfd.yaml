# Best-fit decreasing: whole samples, packed tightly.
strategy: bfd
share_prefixes: auto
require: false # true stops where the model cannot be packed exactly
