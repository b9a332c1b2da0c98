/* What the life cycle's files, and the snapshot code above them, know of each other. */
#pragma once

#include "daemon/box/box.h"

#define BOX_RECORD_VERSION 1
#define BOX_LOG_LIMIT (2 * MIB)

/* registry.c */
int boxes_load(Error **error);
void boxes_unload(void);
/* Removes the record and the folder; the box leaves memory with its last reference. */
int box_forget(Box *box, Error **error);
/* Tells of records that could not be loaded. */
void boxes_report_unloaded(const Progress *progress);
int box_check_name(const char *what, const char *name, Error **error);

/* record.c */
const Backend *backend_find(const char *name);
/* Fails if a box's disk cannot be used with this manifest. */
int box_check_manifest(Box *box, Json *manifest, Error **error);
void box_emit_progress(void *context, const char *kind, const char *text);

/* services.c: the services in ascending order, ending with NULL. */
const BoxService **services(void);
size_t service_count(void);
extern const LinkHandlers box_link_handlers;
/* For a stopped box whose disk is replaced: the services forget what they knew of it. */
void box_reset_services(Box *box);
int box_activate(Box *box, Error **error);
void box_deactivate(Box *box);
int box_attach(Box *box, Error **error);
void box_detach(Box *box);

/* Calls a hook of each service that has it; the first form stops at a failure and is then -1. */
#define SERVICES_TRY(hook, ...)                                                                              \
    __extension__({                                                                                          \
        int status_ = 0;                                                                                     \
        for (const BoxService **service_ = services(); *service_ && status_ >= 0; service_++)                \
            status_ = (*service_)->hook ? (*service_)->hook(__VA_ARGS__) : 0;                                \
        status_ < 0 ? -1 : 0;                                                                                \
    })
#define SERVICES_TELL(hook, ...)                                                                             \
    for (const BoxService **service_ = services(); *service_; service_++)                                    \
    (*service_)->hook ? (*service_)->hook(__VA_ARGS__) : (void)0
#define SERVICES_TELL_BACKWARDS(hook, ...)                                                                   \
    for (size_t index_ = service_count(); index_--;)                                                         \
    services()[index_]->hook ? services()[index_]->hook(__VA_ARGS__) : (void)0

/* operation.c */
/* Runs an operation in the background and logs its failure. */
void box_operate_later(Box *box, BoxOperation operation);

/* Operations, for box_operate() or from inside another; they ignore their argument. */
int box_start(Box *box, void *argument, Error **error);
int box_up(Box *box, void *argument, Error **error);
int box_stop(Box *box, void *argument, Error **error);
int box_kill(Box *box, void *argument, Error **error); /* no shutdown: saved memory is dropped too */
int box_suspend(Box *box, void *argument, Error **error);
/* Brings the box's state in line with its link. */
int box_reconcile(Box *box, void *argument, Error **error);

/* Builds the project's config for a box. *built stays NULL if the box has that config already. */
int box_build(Box *box, Json **built, Error **error);
bool box_config_stale(Box *box);
/* Whether its backend is running, even with a helper that does not answer. */
bool box_alive(const Box *box);
bool box_has_memory(Box *box);
void box_set_failed(Box *box, const char *cause);
/* Ends the present operation early, where that is safe; with force, a wake-up or a shutdown too. */
void box_interrupt(Box *box, bool force);
void box_adopt(Box *box);
void box_describe(Box *box, Json *status);

/* usage.c */
uint64_t folder_bytes(const char *folder);
void box_measure_disk(Box *box, Json *status);
