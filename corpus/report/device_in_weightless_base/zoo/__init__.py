"""Model zoo."""
from .base import Base
