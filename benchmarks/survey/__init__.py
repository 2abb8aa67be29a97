"""Every public function, cold, warm, under `jit` and against a plain alternative."""
