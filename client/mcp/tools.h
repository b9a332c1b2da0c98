/* The tools of `agentbox mcp`. Each is one call of an RPC method, with only the parameters that its row
 * names. */
#pragma once

#include "proto/json.h"
#include "proto/text.h"

#define MCP_MAX_RESULT (40 * KIB)
#define MCP_MAX_STREAM (16 * KIB) /* of a command's stdout, and of its stderr */

typedef struct Parameter {
    const char *name;
    const char *type; /* of JSON Schema: string, integer, number, boolean, or array (of strings) */
    const char *help;
    bool required;
} Parameter;

typedef struct ToolUse {
    const struct Tool *tool;
    Json *arguments;    /* as the model gave them */
    const char *method; /* what the daemon is asked */
    Json *params;
    bool streams; /* the method takes descriptors, whose output is collected in: */
    Excerpt output[2];
} ToolUse;

typedef enum Effect { READS, ADDS, OVERWRITES } Effect;

typedef struct Tool {
    const char *name, *help;
    const Parameter *parameters; /* ends with {0}; "fork" is implied */
    Effect effect;
    const char *method;
    const char *defaults; /* optional: params as JSON text */
    /* Optional: changes the method or the params, which start as the defaults and the arguments. */
    int (*prepare)(ToolUse *use, Error **error);
    void (*render)(const ToolUse *use, Json *result, Buf *text);
} Tool;

/* Ends with {0}. */
extern const Tool mcp_tools[];

const Tool *tool_find(const char *name);
/* The tools as "tools/list" describes them. */
Json *tools_describe(void);
/* Checks the arguments, and makes the daemon's request. `box` is the {"project", "box"} that the server is
 * for. */
int tool_use_init(ToolUse *use, const Tool *tool, Json *arguments, Json *box, Error **error);
void tool_use_clear(ToolUse *use);
/* Forks are named after the server's box, which puts the project's other boxes out of a model's reach. */
char *fork_box_name(Json *box, const char *fork);
