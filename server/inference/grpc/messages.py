"""The protocol's messages, with the fields that this server reads or writes.

They are built at import, in a pool of their own. Generated code would tie us to one version of
protobuf, and would clash with that of a client in the same process. Only the numbers and types
go on the wire, so a map is declared as the list of entries that it is there.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

PACKAGE = "inference"

_FIELDS = {
    "Empty": "",
    "ModelRequest": "string name 1, string version 2",
    "ServerLiveResponse": "bool live 1",
    "ReadyResponse": "bool ready 1",
    "ServerMetadataResponse": "string name 1, string version 2, string[] extensions 3",
    "TensorMetadata": "string name 1, string datatype 2, int64[] shape 3",
    "ModelMetadataResponse": "string name 1, string[] versions 2, string platform 3, "
    "TensorMetadata[] inputs 4, TensorMetadata[] outputs 5",
    "InferParameter": "bool bool_param 1, int64 int64_param 2, string string_param 3, "
    "double double_param 4, uint64 uint64_param 5",
    "Entry": "string key 1, InferParameter value 2",
    "Contents": "bool[] bool_contents 1, int32[] int_contents 2, int64[] int64_contents 3, "
    "uint32[] uint_contents 4, uint64[] uint64_contents 5, float[] fp32_contents 6, "
    "double[] fp64_contents 7, bytes[] bytes_contents 8",
    "Tensor": "string name 1, string datatype 2, int64[] shape 3, Entry[] parameters 4, "
    "Contents contents 5",
    "RequestedOutput": "string name 1, Entry[] parameters 2",
    "ModelInferRequest": "string model_name 1, string model_version 2, string id 3, "
    "Entry[] parameters 4, Tensor[] inputs 5, RequestedOutput[] outputs 6, "
    "bytes[] raw_input_contents 7",
    "RawInputs": "bytes[] raw_input_contents 7",
    "ModelInferResponse": "string model_name 1, string model_version 2, string id 3, "
    "Entry[] parameters 4, Tensor[] outputs 5, bytes[] raw_output_contents 6",
    # The rest are Triton's extensions.
    "ModelStreamInferResponse": "string error_message 1, ModelInferResponse infer_response 2",
    "ModelIndex": "string name 1, string version 2, string state 3",
    "RepositoryIndexResponse": "ModelIndex[] models 1",
    "ModelInput": "string name 1, DataType data_type 2, int64[] dims 4, bool optional 8",
    "ModelOutput": "string name 1, DataType data_type 2, int64[] dims 3",
    "SequenceBatching": "uint64 max_sequence_idle_microseconds 1",
    "ModelConfig": "string name 1, string platform 2, int32 max_batch_size 4, "
    "ModelInput[] input 5, ModelOutput[] output 6, Empty dynamic_batching 11, "
    "SequenceBatching sequence_batching 13",
    "ModelConfigResponse": "ModelConfig config 1",
}
_DATA_TYPES = (
    "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16"
)


def _build() -> dict[str, Any]:
    described = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="ssmrt.proto", package=PACKAGE, syntax="proto3")
    data_type = file.enum_type.add(name="DataType")
    for number, name in enumerate(_DATA_TYPES.split()):
        data_type.value.add(name=f"TYPE_{name}", number=number)
    for message_name, fields in _FIELDS.items():
        message = file.message_type.add(name=message_name)
        for kind, name, tag in map(str.split, filter(None, fields.split(","))):
            field = message.field.add(name=name, number=int(tag))
            field.label = described.LABEL_REPEATED if "[]" in kind else described.LABEL_OPTIONAL
            if (kind := kind.removesuffix("[]")).islower():
                field.type = described.Type.Value(f"TYPE_{kind.upper()}")
            else:
                field.type = described.TYPE_MESSAGE if kind in _FIELDS else described.TYPE_ENUM
                field.type_name = f".{PACKAGE}.{kind}"
        if message_name == "InferParameter":
            message.oneof_decl.add(name="choice")
            for field in message.field:
                field.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    found = {name: pool.FindMessageTypeByName(f"{PACKAGE}.{name}") for name in _FIELDS}
    return {name: message_factory.GetMessageClass(each) for name, each in found.items()}


MESSAGES = _build()
"""Each message's class, by name."""
