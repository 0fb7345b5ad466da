from .config import ModelConfig as ModelConfig
