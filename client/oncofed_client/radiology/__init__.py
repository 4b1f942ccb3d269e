"""CT and MRI volumes: reading, each task's recipe, and augmentation."""
