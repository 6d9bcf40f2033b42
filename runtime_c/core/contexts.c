#include "contexts.h"

#include "messages.h"
#include "platform.h"

_Static_assert(sizeof(nb_binding) == NB_BINDING_BYTES, "NB_BINDING_BYTES is out of date");

enum { UNLOCKED, LOCKED, CONTENDED };

/* Each phase runs on every backend before the next phase starts, and is undone in reverse order. */
enum phase { CONTEXT, BEFORE_LOAD, AFTER_LOAD, PHASE_COUNT };

static void lock_futex(uint32_t *word)
{
    uint32_t expected = UNLOCKED;
    if (__atomic_compare_exchange_n(word, &expected, LOCKED, 0, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
        return;
    while (__atomic_exchange_n(word, CONTENDED, __ATOMIC_ACQUIRE) != UNLOCKED)
        nb_platform_wait(word, CONTENDED);
}

static void unlock_futex(uint32_t *word)
{
    if (__atomic_exchange_n(word, UNLOCKED, __ATOMIC_RELEASE) == CONTENDED)
        nb_platform_wake(word);
}

/* After a fork, a driver's threads are gone, and its locks and the backend's may never unlock. */
static bool is_inherited(nb_contexts *contexts)
{
    const uint32_t current_owner = nb_platform_get_fork_depth() + 1;
    uint32_t owner = 0;
    __atomic_compare_exchange_n(&contexts->owner, &owner, current_owner, 0, __ATOMIC_RELAXED,
                                __ATOMIC_RELAXED);
    return owner && owner != current_owner;
}

static nb_status fail_after_fork(nb_session *session, const nb_backend *backend)
{
    return nb_fail(session, NB_ERROR_UNAVAILABLE, backend->id,
                   "a parent process used this backend before fork. Fork before the first "
                   "nb_open, or exec in the child");
}

nb_status nb_check_context_owners(nb_session *session)
{
    for (size_t i = 0; i < session->plan->share_count; i++) {
        const nb_backend *backend = session->plan->shares[i].backend;
        if (backend->contexts && is_inherited(backend->contexts))
            return fail_after_fork(session, backend);
    }
    return NB_OK;
}

/* Returns the context of `device`, else a free slot, else NULL. */
static nb_context *find_context_slot(nb_contexts *contexts, uintptr_t device)
{
    nb_context *free_slot = NULL;
    for (nb_context *slot = contexts->slots; slot < contexts->slots + NB_MAX_DEVICES; slot++) {
        if (!slot->users)
            free_slot = slot;
        else if (slot->device == device)
            return slot;
    }
    return free_slot;
}

static nb_status acquire_context(nb_binding *binding)
{
    const nb_backend *backend = binding->share->backend;
    uintptr_t device = 0;
    nb_status status = backend->find_device ? backend->find_device(binding, &device) : NB_OK;
    if (status != NB_OK)
        return status;
    nb_context *context = binding->context = find_context_slot(backend->contexts, device);
    if (!context)
        return nb_fail(binding->session, NB_ERROR_BACKEND, backend->id, "too many devices in use");
    if (!context->users) {
        context->device = device;
        context->state = NULL;
        status = backend->create_context ? backend->create_context(binding) : NB_OK;
    }
    context->users += status == NB_OK;
    return status;
}

static nb_status release_context(nb_binding *binding)
{
    const nb_backend *backend = binding->share->backend;
    if (--binding->context->users == 0 && backend->destroy_context)
        backend->destroy_context(binding->context);
    return NB_OK;
}

static nb_hook *get_hook(const nb_backend *backend, enum phase phase, bool is_undo)
{
    if (phase == CONTEXT)
        return is_undo ? release_context : acquire_context;
    if (phase == BEFORE_LOAD)
        return is_undo ? backend->after_unload : backend->before_load;
    return is_undo ? backend->before_unload : backend->after_load;
}

/* `call_index` enumerates the (phase, backend) pairs in phase-major order. */
static nb_status call_hook(nb_session *session, const nb_plan *plan, size_t call_index,
                           bool is_undo)
{
    nb_binding *binding = &session->bindings[call_index % plan->share_count];
    const nb_backend *backend = binding->share->backend;
    nb_hook *hook = get_hook(backend, call_index / plan->share_count, is_undo);
    if (!hook || !backend->contexts)
        return NB_OK;
    if (is_inherited(backend->contexts))
        return is_undo ? NB_OK : fail_after_fork(session, backend);
    lock_futex(&backend->contexts->lock);
    nb_status status = hook(binding);
    unlock_futex(&backend->contexts->lock);
    if (status != NB_OK && !session->message[0])
        nb_fail(session, status, backend->id, nb_status_text(status));
    return status;
}

/* Undoes the first `call_count` calls. Returns the first failure, which may be `status`, and
 * preserves its message. */
static nb_status undo_hooks(nb_session *session, const nb_plan *plan, size_t call_count,
                            nb_status status)
{
    char first_message[NB_MESSAGE_BYTES];
    nb_set_text(first_message, session->message);
    while (call_count--) {
        nb_status undo_status = call_hook(session, plan, call_count, true);
        if (status == NB_OK && undo_status != NB_OK) {
            status = undo_status;
            nb_set_text(first_message, session->message);
        }
    }
    nb_set_text(session->message, first_message);
    return status;
}

nb_status nb_load_plan(nb_session *session, const nb_plan *plan, const nb_options *options)
{
    for (size_t i = 0; i < plan->share_count; i++)
        session->bindings[i] = (nb_binding){session, plan, &plan->shares[i], options, NULL, NULL};
    for (size_t call_count = 0; call_count < PHASE_COUNT * plan->share_count; call_count++) {
        nb_status status = call_hook(session, plan, call_count, false);
        if (status != NB_OK)
            return undo_hooks(session, plan, call_count, status);
    }
    for (size_t i = 0; i < plan->share_count; i++)
        session->bindings[i].options = NULL;
    return NB_OK;
}

nb_status nb_unload_plan(nb_session *session, const nb_plan *plan)
{
    return undo_hooks(session, plan, PHASE_COUNT * plan->share_count, NB_OK);
}
