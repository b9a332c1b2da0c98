#include "proto/jsonrpc.h"

Json *jsonrpc_request(Json *id, const char *method, Json *params) {
    Json *message = JSON_OBJECT("jsonrpc", "2.0", "method", method);
    if (id)
        json_set(message, "id", json_object_get(id));
    if (params)
        json_set(message, "params", json_object_get(params));
    return message;
}

static Json *response(Json *id, const char *key, Json *value) {
    Json *message = JSON_OBJECT("jsonrpc", "2.0");
    json_set(message, "id", json_object_get(id));
    json_set(message, key, value);
    return message;
}

Json *jsonrpc_result(Json *id, Json *result) {
    return response(id, "result", json_object_get(result));
}

Json *jsonrpc_error(Json *id, int code, const Error *error) {
    Json *body = JSON_OBJECT("message", error->message);
    json_set_int(body, "code", code);
    if (error->kind)
        json_set(body, "data", JSON_OBJECT("kind", error->kind));
    return response(id, "error", body);
}

void jsonrpc_write(Buf *out, Json *message) {
    const char *text = json_text(message);
    buf_add(out, text, strlen(text));
    buf_add(out, "\n", 1);
}

int jsonrpc_read(LineReader *reader, Json **message, Error **error) {
    Buf *input = &reader->input;
    while (reader->scanned < input->length) {
        const char *end = memchr(input->data + reader->scanned, '\n', input->length - reader->scanned);
        reader->scanned = end ? 0 : input->length;
        if (!end)
            break;
        size_t length = (size_t)(end - input->data) + 1;
        const char *start = str_after(input->data, "\xef\xbb\xbf");
        start = start ? start : input->data;
        bool blank = start + strspn(start, " \t\r") == end;
        if (!blank)
            *message = json_parse(start, (size_t)(end - start) + 1, error);
        buf_consume(input, length);
        if (!blank)
            return 1;
    }
    return 0;
}
