"""What the tests share: execution paths, inputs, memory layouts and the accuracy limits."""
