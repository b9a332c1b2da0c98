/* The clients' wire format: JSON-RPC 2.0, one message a line. */
#pragma once

#include "proto/json.h"

#define JSONRPC_MAX_LINE (32 * MIB)

enum {
    JSONRPC_PARSE_ERROR = -32700,
    JSONRPC_INVALID_REQUEST = -32600,
    JSONRPC_NO_METHOD = -32601,
    JSONRPC_INVALID_PARAMS = -32602,
    JSONRPC_FAILED = -32000,
};

/* These share their arguments and return a new message. A request without an id is a notification. */
Json *jsonrpc_request(Json *id, const char *method, Json *params);
Json *jsonrpc_result(Json *id, Json *result);
Json *jsonrpc_error(Json *id, int code, const Error *error);
/* Appends a message as a line. */
void jsonrpc_write(Buf *out, Json *message);

typedef struct LineReader {
    Buf input;
    size_t scanned;
} LineReader;

/* Takes the next line that is not blank. Returns 0 if none is whole yet; else 1, and sets *message or *error.
 */
int jsonrpc_read(LineReader *reader, Json **message, Error **error);
