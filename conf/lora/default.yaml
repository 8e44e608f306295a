enabled: true
rank: 16
alpha: 32.0
dropout: 0.0
target_modules: null # every linear layer and expert, but the head
