# @package _global_
# SmolVLM learns to read handwritten digits (MNIST, by LeCun, Cortes and Burges), sized for two CPU cores.
# data.path=FILE takes any table with the columns image and label.
name: image_digits
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  # By default, a digit of 28 pixels would be enlarged to 17 tiles of 512.
  processor_args:
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16
data:
  path: ylecun/mnist
  format:
    prompt: Which digit is this?
  columns:
    response: label
  max_rows: 200
