// A protobuf message that can be read and edited without a schema, and loses no field on the way.

import "./node_modules/protobufjs/dist/minimal/protobuf.min.js";

const { Reader, Writer } = globalThis.protobuf;
const VARINT = 0, DELIMITED = 2, FIXED32 = 5;

export class Message {
  #fields = []; // {number, encoded, value}

  constructor(bytes = new Uint8Array()) {
    const reader = Reader.create(bytes);
    while (reader.pos < reader.len) {
      const start = reader.pos, key = reader.uint32();
      let value;
      if ((key & 7) === DELIMITED) value = reader.bytes();
      else if ((key & 7) === VARINT) value = Number(reader.int64());
      else reader.skipType(key & 7);
      this.#fields.push({ number: key >>> 3, encoded: bytes.subarray(start, reader.pos), value });
    }
  }

  /** The numbers or the bytes that a field holds. */
  values(number) {
    return this.#fields.filter((field) => field.number === number).map((field) => field.value);
  }

  texts(number) {
    return this.values(number).map((bytes) => new TextDecoder().decode(bytes));
  }

  text(number) {
    return this.texts(number).at(-1) ?? "";
  }

  messages(number) {
    return this.values(number).map((bytes) => new Message(bytes));
  }

  /** A repeated pair of strings, the key in field 1 and the value in field 2. */
  entries(number) {
    return Object.fromEntries(this.messages(number).map((entry) => [entry.text(1), entry.text(2)]));
  }

  /** Replaces a field by strings, bytes, messages, integers or `{float}`s, and returns this message. */
  set(number, values) {
    const writer = Writer.create();
    const key = (type) => writer.uint32(number << 3 | type);
    for (const value of values) {
      if (typeof value === "string") key(DELIMITED).string(value);
      else if (value instanceof Message) key(DELIMITED).bytes(value.encode());
      else if (value instanceof Uint8Array) key(DELIMITED).bytes(value);
      else if (typeof value === "number") key(VARINT).int64(value);
      else key(FIXED32).float(value.float);
    }
    const others = this.#fields.filter((field) => field.number !== number);
    this.#fields = others.concat(new Message(writer.finish()).#fields);
    return this;
  }

  encode() {
    const bytes = new Uint8Array(this.#fields.reduce((sum, { encoded }) => sum + encoded.length, 0));
    let at = 0;
    for (const { encoded } of this.#fields) {
      bytes.set(encoded, at);
      at += encoded.length;
    }
    return bytes;
  }
}
