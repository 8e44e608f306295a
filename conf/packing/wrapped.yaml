strategy: wrapped
