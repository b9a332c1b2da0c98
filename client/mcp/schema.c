/* From the table of tools to their JSON Schemas, and from a model's arguments to a request for the daemon. */
#include "client/mcp/tools.h"

static const Parameter fork_parameter = {"fork", "string", "Act on this fork instead of the main box"};

/* A tool's own parameters, then the implied one, then NULL. */
static const Parameter *next_parameter(const Tool *tool, const Parameter *previous) {
    if (previous == &fork_parameter)
        return NULL;
    const Parameter *next = previous ? previous + 1 : tool->parameters;
    return next && next->name ? next : streq(tool->name, "fork") ? NULL : &fork_parameter;
}

#define EACH_PARAMETER(parameter, tool)                                                                      \
    const Parameter *parameter = next_parameter((tool), NULL);                                               \
    (parameter);                                                                                             \
    (parameter) = next_parameter((tool), (parameter))

const Tool *tool_find(const char *name) {
    for (const Tool *tool = mcp_tools; tool->name; tool++)
        if (streq(tool->name, name))
            return tool;
    return NULL;
}

static Json *input_schema(const Tool *tool) {
    Json *schema = JSON_OBJECT("type", "object");
    for (EACH_PARAMETER(parameter, tool)) {
        Json *property = JSON_OBJECT("type", parameter->type, "description", parameter->help);
        if (streq(parameter->type, "array"))
            json_set(property, "items", JSON_OBJECT("type", "string"));
        json_set(json_ensure_object(schema, "properties"), parameter->name, property);
        if (parameter->required)
            json_append(json_ensure_array(schema, "required"), json_object_new_string(parameter->name));
    }
    json_set_bool(schema, "additionalProperties", false);
    return schema;
}

Json *tools_describe(void) {
    Json *list = json_object_new_array();
    for (const Tool *tool = mcp_tools; tool->name; tool++) {
        Json *description = JSON_OBJECT("name", tool->name, "description", tool->help);
        json_set(description, "inputSchema", input_schema(tool));
        Json *hints = json_ensure_object(description, "annotations");
        json_set_bool(hints, "readOnlyHint", tool->effect == READS);
        json_set_bool(hints, "destructiveHint", tool->effect == OVERWRITES);
        json_set_bool(hints, "openWorldHint", streq(tool->method, "exec"));
        json_append(list, description);
    }
    return list;
}

static bool has_type(Json *value, const char *type) {
    const char *actual = json_type_to_name(json_object_get_type(value));
    bool whole = streq(actual, "int");
    return streq(actual, type) || (whole && streq(type, "integer")) ||
           (streq(type, "number") && (whole || streq(actual, "double")));
}

static int check_arguments(const Tool *tool, Json *arguments, Error **error) {
    AUTO_STRV Strv known = {0};
    for (EACH_PARAMETER(parameter, tool)) {
        Json *value = json_get(arguments, parameter->name);
        if (!value && parameter->required)
            return error_set(error, "%s needs the argument \"%s\"", tool->name, parameter->name);
        if (value && !has_type(value, parameter->type))
            return error_set(error, "the argument \"%s\" must be of type %s", parameter->name,
                             parameter->type);
        if (streq(parameter->type, "string") && value && !json_str(value, NULL) &&
            !streq(tool->name, "write"))
            return error_set(error, "the argument \"%s\" holds a NUL", parameter->name);
        strv_add(&known, parameter->name);
    }
    for (struct lh_entry *entry = json_object_get_object(arguments)->head; entry; entry = entry->next)
        if (!strv_has(&known, lh_entry_k(entry))) {
            AUTO_FREE char *names = strv_join(&known, ", ");
            return error_set(error, "%s has no argument \"%.100s\"; it takes %s", tool->name,
                             (const char *)lh_entry_k(entry), names);
        }
    return 0;
}

char *fork_box_name(Json *box, const char *fork) {
    return strf("%s-fork-%s", json_str(box, "box") ? json_str(box, "box") : "default", fork);
}

int tool_use_init(ToolUse *use, const Tool *tool, Json *arguments, Json *box, Error **error) {
    const char *defaults = tool->defaults ? tool->defaults : "{}";
    *use = (ToolUse){.tool = tool,
                     .arguments = json_object_get(arguments),
                     .method = tool->method,
                     .params = json_parse(defaults, strlen(defaults), error),
                     .output = {{.limit = MCP_MAX_STREAM}, {.limit = MCP_MAX_STREAM}}};
    if (!use->params || check_arguments(tool, arguments, error) < 0)
        return -1;
    /* Some clients send null for what they leave out. */
    for (EACH_PARAMETER(parameter, tool))
        if (parameter != &fork_parameter && json_get(arguments, parameter->name))
            json_share(use->params, arguments, parameter->name);
    json_merge(use->params, box);
    json_set_bool(use->params, "progress", true);
    Json *fork = json_get(arguments, "fork");
    if (fork && json_object_get_string_len(fork)) {
        AUTO_FREE char *name = fork_box_name(box, json_object_get_string(fork));
        json_set_str(use->params, "box", name);
    }
    return tool->prepare ? tool->prepare(use, error) : 0;
}

void tool_use_clear(ToolUse *use) {
    json_clear(&use->arguments);
    json_clear(&use->params);
    for (size_t i = 0; i < COUNT(use->output); i++)
        excerpt_clear(&use->output[i]);
}
