strategy: pad
