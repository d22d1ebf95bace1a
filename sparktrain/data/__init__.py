"""From table columns to minibatches."""
