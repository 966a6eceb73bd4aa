"""Other systems' quantizers, bit for bit and in their own vocabulary."""

from jaxq.compat import coreai, hipdnn, kleidiai, rocke

__all__ = ["coreai", "hipdnn", "kleidiai", "rocke"]
