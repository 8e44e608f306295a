strategy: bucket
