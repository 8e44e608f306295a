name: constant
