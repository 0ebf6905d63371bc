name: distillation
