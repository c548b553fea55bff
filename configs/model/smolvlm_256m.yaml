# One 256-pixel tile of 16 tokens an image, which a CPU can afford.
path: HuggingFaceTB/SmolVLM-256M-Instruct
processor:
  do_image_splitting: false
  size: {longest_edge: 256}
  max_image_size: {longest_edge: 256}
  image_seq_len: 16
