"""Streams of bits along the last axis, low bits first, in NumPy so that nothing is compiled."""

import numpy as np

from jaxq._numerics.packing import bytes_per_run, codes_per_run, packed_length


def word_count(length: int, bits: int) -> int:
    return -(-length * bits // 32)


def stream(words: np.ndarray, bits: int, length: int) -> np.ndarray:
    """The bytes that hold the first `length` codes of a stream of int32 words."""
    data = np.ascontiguousarray(words).view(np.uint8)[..., : packed_length(length, bits)]
    return _trimmed(data, bits, length)


def words(data: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(_padded(data, 4)).view(np.int32)


def flip_signs(data: np.ndarray, bits: int, length: int) -> np.ndarray:
    """Turns two's complement into offset binary, and back."""
    return data ^ pack(np.full(length, 1 << (bits - 1), np.uint8), bits)


def unpack(data: np.ndarray, bits: int, length: int) -> np.ndarray:
    """One code in each byte."""
    runs = _runs(data, bytes_per_run(bits))
    codes = np.empty((*runs.shape[:-1], codes_per_run(bits)), np.uint8)
    for place in range(codes.shape[-1]):
        byte, shift = divmod(place * bits, 8)
        code = runs[..., byte] >> shift
        if shift + bits > 8:
            code |= runs[..., byte + 1] << (8 - shift)
        codes[..., place] = code & ((1 << bits) - 1)
    return _merged(codes)[..., :length]


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """`codes` are uint8 below 2**bits."""
    if bits == 8:
        return codes
    runs = _runs(codes, codes_per_run(bits))
    data = np.zeros((*runs.shape[:-1], bytes_per_run(bits)), np.uint8)
    for place in range(runs.shape[-1]):
        byte, shift = divmod(place * bits, 8)
        data[..., byte] |= runs[..., place] * np.uint8(1 << shift)  # NumPy's << is slower
        if shift + bits > 8:
            data[..., byte + 1] |= runs[..., place] >> (8 - shift)
    return _merged(data)[..., : packed_length(codes.shape[-1], bits)]


def _trimmed(data: np.ndarray, bits: int, length: int) -> np.ndarray:
    if spare := -length * bits % 8:
        data = data.copy()
        data[..., -1] &= 0xFF >> spare
    return data


def _padded(x: np.ndarray, multiple: int) -> np.ndarray:
    spare = -x.shape[-1] % multiple
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, spare)]) if spare else x


def _runs(x: np.ndarray, size: int) -> np.ndarray:
    x = _padded(x, size)
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def _merged(x: np.ndarray) -> np.ndarray:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])
