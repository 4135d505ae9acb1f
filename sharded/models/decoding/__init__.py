"""Keeps ranks in step while they generate: rank 0 chooses each token, and any rank may stop them all."""
