"""The TFRecords of the transformers-bart-pretrain script, read without TensorFlow.

A record is a length and a payload, each followed by its masked CRC-32C. The payload is not a tf.train.Example, but a
string tensor that holds two serialised int32 tensors: the source's ids and the target's.
"""

import itertools
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from xopen import xopen

from seqsmith.utils import UserError
from seqsmith.utils.files import os_errors

MAX_RECORD_BYTES = 64 << 20
_INT32 = 3  # in TensorFlow's numbering of types


def masked_crc(data: bytes) -> int:
    import google_crc32c

    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def read_id_pairs(path: Path) -> Iterator[tuple[list[int], list[int]]]:
    with os_errors("read", path):
        stream = xopen(path, "rb", threads=0)
    with stream:
        for number in itertools.count(1):
            try:
                if not (header := stream.read(12)):
                    return
                size, crc = struct.unpack("<QI", header)
                if crc != masked_crc(header[:8]) or size > MAX_RECORD_BYTES:
                    raise ValueError("its length is not valid")
                payload = stream.read(size)
                if struct.unpack("<I", stream.read(4))[0] != masked_crc(payload):
                    raise ValueError("it does not match its checksum")
                pair = _ids(payload)
            except (struct.error, EOFError):
                raise UserError(f"{path} is cut short in record {number}") from None
            except Exception as error:  # gzip and protobuf each have exceptions of their own
                raise UserError(f"{path}, record {number} cannot be read: {error}") from error
            yield pair


def _ids(payload: bytes) -> tuple[list[int], list[int]]:
    from tensorboard.compat.proto.tensor_pb2 import TensorProto

    sides = [TensorProto.FromString(side) for side in TensorProto.FromString(payload).string_val]
    if len(sides) != 2 or any(side.dtype != _INT32 for side in sides):
        raise ValueError("it is not a pair of int32 tensors, as the BART pre-training script writes")
    source, target = (np.frombuffer(side.tensor_content, "<i4").tolist() or list(side.int_val) for side in sides)
    return source, target
