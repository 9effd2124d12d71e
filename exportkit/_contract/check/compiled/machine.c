/* Runs the instructions that lower.py makes from a plan, on one call.
 *
 * It uses Python's limited API and does not link to torch, so one build serves every version of
 * both. Tensors are read through the function table that torch offers for DLPack.
 *
 * A run has two kinds of register. A "value" holds a Python object and owns a reference to it. A
 * "number" holds an int64. The instructions come from lower.py alone, so their operands are trusted.
 * A run ends at the first instruction that is not sure of the call, and the fallback then decides.
 * A Check is never changed after it is made, so threads may share one.
 */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <stdint.h>
#include <string.h>

/* The parts of DLPack's ABI, major version 1, that are needed here. */
typedef struct {
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t dtype_code, dtype_bits;
    uint16_t dtype_lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} TensorView;

typedef int (*ViewFunction)(void *tensor, TensorView *view);

typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *to_managed, *from_managed;
    ViewFunction view; /* May be NULL. It sets a Python error when it fails. */
} ExchangeTable;

enum { CPU = 1, SIGNED = 0, ANY = -1 };

/* In each comment, v[...] is a value, n[...] a number and k[...] a constant. */
#define OPCODES(X)                                                                                 \
    X(UNPACK)     /* v[a] is a k[d], a tuple or a list. Its b items go to v[c...]. */              \
    X(ITEMS)      /* v[a] is a dict with the b keys k[d...], in order if e. To v[c...]. */         \
    X(OPEN)       /* The function k[d] gives the b children of v[a]. To v[c...]. */                \
    X(ATTRIBUTES) /* As OPEN, but a k[d+1] has them as the attributes k[d+3...]. */                \
    X(OWN_DICT)   /* As ATTRIBUTES, but they fill its __dict__, apart from the set k[d+2]. */      \
    X(TENSOR)     /* v[a] has dtype b, device c and rank d. Its sizes go to n[e...]. */            \
    X(STRIDES)    /* v[a] has the b strides n[c...]. With an alignment d, all of them count. */    \
    X(ELEMENTS)   /* Each element of v[a] is between n[b] and n[c], or is n[d] if e. */            \
    X(HAS_TYPE)   /* The type of v[a] is k[d]. */                                                  \
    X(IS)         /* v[a] is k[d] or, if e, has its type and equals it. */                         \
    X(CALL)       /* v[c] = k[d](*v[a:a+b]) */                                                     \
    X(MOVE)       /* v[c] = v[a] */                                                                \
    X(BOX)        /* v[c] = n[a] */                                                                \
    X(UNBOX)      /* n[e] = v[a], which is an int. */                                              \
    X(SET)        /* n[e] = a */                                                                   \
    X(WITHIN)     /* b <= n[a] <= c */                                                             \
    X(SAME)       /* n[a] == n[b] */                                                               \
    X(REQUIRE)    /* n[a] != 0 */                                                                  \
    X(SELECT)     /* n[e] = n[b] if n[a] else n[c] */                                              \
    /* Each of the rest is n[e] = f(n[a], n[b]), with Python's meaning. */                         \
    X(ADD) X(MULTIPLY) X(DIVIDE) X(REMAINDER) X(LESS) X(EQUAL)

#define AS_MEMBER(name) OP_##name,
enum { OPCODES(AS_MEMBER) };

typedef struct {
    int64_t op, a, b, c, d, e;
} Instruction;

typedef struct {
    PyObject_HEAD
    PyObject *held; /* The tuple of the constructor's arguments, which keeps all below alive. */
    PyObject *fallback, *tensor_type, *parameter_type;
    PyObject **constants;
    Instruction *code;
    Py_ssize_t length, value_count, number_count, result_count;
    Py_ssize_t *results;
    ViewFunction view;
} Check;

/* Every function below returns 1 for "certainly good". After a 0 a Python error may be set. */

/* Takes over the reference. An instruction that starts again may fill a register twice. */
static inline int store(PyObject **value, PyObject *item) {
    PyObject *old = *value;
    *value = item;
    Py_XDECREF(old);
    return item != NULL;
}

static inline int borrow(PyObject **value, PyObject *item) {
    Py_XINCREF(item);
    return store(value, item);
}

static inline PyObject *type_of(PyObject *value) { return (PyObject *)Py_TYPE(value); }

static int unpack(PyObject *source, int64_t count, PyObject **into) {
    int is_tuple = PyTuple_CheckExact(source);
    if ((is_tuple ? PyTuple_Size(source) : PyList_Size(source)) != count) return 0;
    for (int64_t i = 0; i < count; i++) {
        if (!borrow(into + i, is_tuple ? PyTuple_GetItem(source, i) : PyList_GetItem(source, i)))
            return 0;
    }
    return 1;
}

static int read_by_key(PyObject *dict, PyObject **keys, int64_t count, PyObject **into) {
    if (PyDict_Size(dict) != count) return 0;
    for (int64_t i = 0; i < count; i++) {
        if (!borrow(into + i, PyDict_GetItemWithError(dict, keys[i]))) return 0;
    }
    return 1;
}

/* Only strings are compared, since the __eq__ of another key could change the dict. */
static int read_in_order(PyObject *dict, PyObject **keys, int64_t count, PyObject *skipped,
                         PyObject **into) {
    PyObject *key, *item;
    Py_ssize_t position = 0;
    int64_t found = 0;
    while (PyDict_Next(dict, &position, &key, &item)) {
        int is_next = found < count && key == keys[found];
        if (!is_next) {
            if (!PyUnicode_CheckExact(key)) return 0;
            is_next = found < count && PyUnicode_CheckExact(keys[found]) &&
                      PyUnicode_Compare(key, keys[found]) == 0;
        }
        if (is_next) {
            borrow(into + found++, item);
        } else if (skipped == NULL || PySet_Contains(skipped, key) != 1) {
            return 0;
        }
    }
    return found == count;
}

static int open_with(PyObject *opener, PyObject *source, int64_t count, PyObject **into) {
    PyObject *children = PyObject_CallFunctionObjArgs(opener, source, NULL);
    PyObject *tuple = children ? PySequence_Tuple(children) : NULL;
    int is_good = tuple && unpack(tuple, count, into);
    Py_XDECREF(children);
    Py_XDECREF(tuple);
    return is_good;
}

static int read_attributes(PyObject *source, PyObject **names, int64_t count, PyObject **into) {
    for (int64_t i = 0; i < count; i++) {
        if (!store(into + i, PyObject_GetAttr(source, names[i]))) return 0;
    }
    return 1;
}

static int read_own_dict(PyObject *source, PyObject **k, int64_t count, PyObject **into) {
    PyObject *dict = PyObject_GenericGetDict(source, NULL);
    int is_good = dict && PyDict_CheckExact(dict) && read_in_order(dict, k + 3, count, k[2], into);
    Py_XDECREF(dict);
    return is_good;
}

/* torch refuses a sparse, nested, quantized or meta tensor here. The view points into the tensor,
 * so it is used before any Python code runs. torch asks for writable memory to make it, which ends
 * the sharing of a lazy clone. */
static inline int view_of(const Check *check, PyObject *value, TensorView *view) {
    PyObject *type = type_of(value);
    if (type != check->tensor_type && type != check->parameter_type) return 0;
    if (check->view(value, view) != 0) return 0;
    /* Elements without memory belong to a wrapper, whose layout the view does not show. */
    int is_real = view->data != NULL;
    for (int32_t axis = 0; !is_real && axis < view->ndim; axis++) is_real = view->shape[axis] == 0;
    return is_real;
}

static inline int read_tensor(const Check *check, PyObject *value, const Instruction *step,
                              int64_t *sizes) {
    TensorView view;
    if (!view_of(check, value, &view) || view.ndim != step->d) return 0;
    int64_t dtype = (int64_t)view.dtype_lanes << 16 | view.dtype_code << 8 | view.dtype_bits;
    int64_t device = (int64_t)view.device_type << 32 | (uint32_t)view.device_id;
    for (int32_t axis = 0; axis < view.ndim; axis++) sizes[axis] = view.shape[axis];
    return (step->b == ANY || step->b == dtype) && (step->c == ANY || step->c == device);
}

static int has_strides(const TensorView *view, const int64_t *wanted, int64_t alignment) {
    if (view->strides == NULL && view->ndim) return 0;
    uintptr_t address = (uintptr_t)view->data + view->byte_offset;
    if (alignment && (view->data == NULL || address % (uintptr_t)alignment)) return 0;
    for (int32_t axis = 0; axis < view->ndim; axis++) {
        int is_free = !alignment && (wanted[axis] == ANY || view->shape[axis] == 1);
        if (!is_free && view->strides[axis] != wanted[axis]) return 0;
    }
    return 1;
}

typedef struct {
    int64_t low, high, also;
} Limit;

/* The loop has no early exit, so that the compiler can vectorize it. */
#define SCAN(type, step)                                                                           \
    for (int64_t i = 0; i < size; i++) {                                                           \
        type x;                                                                                    \
        memcpy(&x, data + i * (step), sizeof x);                                                   \
        is_bad |= ((x < limit.low) | (x > limit.high)) & (x != limit.also);                        \
    }

static int scan(const TensorView *view, const char *data, int32_t axis, Limit limit) {
    int64_t width = view->dtype_bits / 8, is_bad = 0;
    int64_t stride = view->ndim ? view->strides[axis] * width : 0;
    int64_t size = stride ? view->shape[axis] : 1; /* An expanded axis repeats one element. */
    if (axis + 1 < view->ndim) {
        for (int64_t i = 0; i < size && !is_bad; i++)
            is_bad = !scan(view, data + i * stride, axis + 1, limit);
    } else if (width == 8) {
        if (stride == 8) SCAN(int64_t, 8) else SCAN(int64_t, stride)
    } else {
        SCAN(int32_t, stride)
    }
    return !is_bad;
}

static int has_elements(const TensorView *view, Limit limit) {
    int is_index = view->dtype_code == SIGNED && (view->dtype_bits == 64 || view->dtype_bits == 32);
    if (!is_index || view->dtype_lanes != 1 || view->device_type != CPU) return 0;
    for (int32_t axis = 0; axis < view->ndim; axis++) {
        if (view->shape[axis] == 0) return 1;
    }
    if (view->ndim > 64 || (view->strides == NULL && view->ndim)) return 0;
    return limit.low <= limit.high && scan(view, (char *)view->data + view->byte_offset, 0, limit);
}

static inline int is_constant(PyObject *value, PyObject *constant, int64_t may_be_equal) {
    if (value == constant) return 1;
    return may_be_equal && type_of(value) == type_of(constant) &&
           PyObject_RichCompareBool(value, constant, Py_EQ) == 1;
}

static PyObject *call(PyObject *function, PyObject **arguments, int64_t count) {
    if (count == 1) return PyObject_CallFunctionObjArgs(function, arguments[0], NULL);
    PyObject *tuple = PyTuple_New(count);
    if (tuple == NULL) return NULL;
    for (int64_t i = 0; i < count; i++) PyTuple_SetItem(tuple, i, Py_NewRef(arguments[i]));
    PyObject *result = PyObject_CallObject(function, tuple);
    Py_DECREF(tuple);
    return result;
}

static int unbox(PyObject *value, int64_t *number) {
    int overflow = 1;
    if (PyLong_CheckExact(value)) *number = PyLong_AsLongLongAndOverflow(value, &overflow);
    return !overflow;
}

static inline int add(int64_t x, int64_t y, int64_t *sum) {
    if (y > 0 ? x > INT64_MAX - y : x < INT64_MIN - y) return 0;
    *sum = x + y;
    return 1;
}

/* A product near the end of the range is left to Python too, which saves an exact test. */
static inline int multiply(int64_t x, int64_t y, int64_t *product) {
    double estimate = (double)x * (double)y;
    if (estimate > 9e18 || estimate < -9e18) return 0;
    *product = x * y;
    return 1;
}

/* C rounds a quotient toward zero, and Python rounds it down. */
static inline int divide(int64_t x, int64_t y, int wants_remainder, int64_t *result) {
    if (y == 0 || (x == INT64_MIN && y == -1)) return 0;
    int is_rounded_up = x % y != 0 && (x < 0) != (y < 0);
    *result = wants_remainder ? x % y + (is_rounded_up ? y : 0) : x / y - is_rounded_up;
    return 1;
}

static inline int execute(const Check *check, const Instruction *step, PyObject **v, int64_t *n) {
    const int64_t a = step->a, b = step->b, c = step->c, d = step->d, e = step->e;
    PyObject **k = check->constants;
    TensorView view;
    switch (step->op) {
    case OP_UNPACK: return type_of(v[a]) == k[d] && unpack(v[a], b, v + c);
    case OP_ITEMS:
        if (!PyDict_CheckExact(v[a])) return 0;
        return e ? read_in_order(v[a], k + d, b, NULL, v + c) : read_by_key(v[a], k + d, b, v + c);
    case OP_ATTRIBUTES:
        if (type_of(v[a]) == k[d + 1]) return read_attributes(v[a], k + d + 3, b, v + c);
        return open_with(k[d], v[a], b, v + c);
    case OP_OWN_DICT:
        if (type_of(v[a]) == k[d + 1] && read_own_dict(v[a], k + d, b, v + c)) return 1;
        return !PyErr_Occurred() && open_with(k[d], v[a], b, v + c);
    case OP_OPEN: return open_with(k[d], v[a], b, v + c);
    case OP_TENSOR: return read_tensor(check, v[a], step, n + e);
    case OP_STRIDES:
        return view_of(check, v[a], &view) && view.ndim == b && has_strides(&view, n + c, d);
    case OP_ELEMENTS: {
        Limit limit = {n[b], n[c], e ? n[d] : n[b]};
        return view_of(check, v[a], &view) && has_elements(&view, limit);
    }
    case OP_HAS_TYPE: return type_of(v[a]) == k[d];
    case OP_IS: return is_constant(v[a], k[d], e);
    case OP_CALL: return store(v + c, call(k[d], v + a, b));
    case OP_MOVE: return borrow(v + c, v[a]);
    case OP_BOX: return store(v + c, PyLong_FromLongLong(n[a]));
    case OP_UNBOX: return unbox(v[a], n + e);
    case OP_SET: n[e] = a; return 1;
    case OP_WITHIN: return b <= n[a] && n[a] <= c;
    case OP_SAME: return n[a] == n[b];
    case OP_REQUIRE: return n[a] != 0;
    case OP_SELECT: n[e] = n[a] ? n[b] : n[c]; return 1;
    case OP_ADD: return add(n[a], n[b], n + e);
    case OP_MULTIPLY: return multiply(n[a], n[b], n + e);
    case OP_DIVIDE: return divide(n[a], n[b], 0, n + e);
    case OP_REMAINDER: return divide(n[a], n[b], 1, n + e);
    case OP_LESS: n[e] = n[a] < n[b]; return 1;
    case OP_EQUAL: n[e] = n[a] == n[b]; return 1;
    }
    return 0;
}

static PyObject *results_of(const Check *check, PyObject **values) {
    PyObject *tuple = PyTuple_New(check->result_count);
    for (Py_ssize_t i = 0; tuple && i < check->result_count; i++)
        PyTuple_SetItem(tuple, i, Py_NewRef(values[check->results[i]]));
    return tuple;
}

enum { ON_STACK = 256 };

/* The graph's inputs, or True if they are not wanted. It gives None if it is not sure, and NULL for
 * an error such as KeyboardInterrupt. */
static PyObject *run(const Check *check, PyObject *const *call, Py_ssize_t count, int wants_inputs) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "it takes args and kwargs");
    PyObject *few_values[ON_STACK], **values = few_values, *result = NULL;
    int64_t few_numbers[ON_STACK], *numbers = few_numbers;
    if (check->value_count > ON_STACK) values = PyMem_New(PyObject *, check->value_count);
    if (check->number_count > ON_STACK) numbers = PyMem_New(int64_t, check->number_count);
    if (values && numbers) {
        memset(values, 0, check->value_count * sizeof *values);
        borrow(values, call[0]);
        borrow(values + 1, call[1]);
        const Instruction *step = check->code, *end = step + check->length;
        while (step < end && execute(check, step, values, numbers)) step++;
        if (step == end) {
            result = wants_inputs ? results_of(check, values) : Py_NewRef(Py_True);
        } else if (!PyErr_Occurred() || PyErr_ExceptionMatches(PyExc_Exception)) {
            PyErr_Clear();
            result = Py_NewRef(Py_None);
        }
        for (Py_ssize_t i = 0; i < check->value_count; i++) Py_XDECREF(values[i]);
    } else {
        PyErr_NoMemory();
    }
    if (values != few_values) PyMem_Free(values);
    if (numbers != few_numbers) PyMem_Free(numbers);
    return result;
}

static PyObject *or_fallback(const Check *check, PyObject *const *call, PyObject *result) {
    if (result != Py_None) return result;
    Py_DECREF(result);
    return PyObject_CallFunctionObjArgs(check->fallback, call[0], call[1], NULL);
}

static PyObject *check_accept(PyObject *self, PyObject *const *call, Py_ssize_t count) {
    return or_fallback((Check *)self, call, run((Check *)self, call, count, 1));
}

static PyObject *check_judge(PyObject *self, PyObject *const *call, Py_ssize_t count) {
    return or_fallback((Check *)self, call, run((Check *)self, call, count, 0));
}

static PyObject *check_alone(PyObject *self, PyObject *const *call, Py_ssize_t count) {
    return run((Check *)self, call, count, 1);
}

static ViewFunction view_function(PyObject *capsule) {
    if (!PyCapsule_IsValid(capsule, "dlpack_exchange_api")) return NULL;
    const ExchangeTable *table = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    return table->major == 1 ? table->view : NULL;
}

static int check_fill(Check *check, PyObject *args) {
    PyObject *code, *constants, *results, *capsule;
    if (!PyArg_ParseTuple(args, "SO!O!nnOOOO", &code, &PyTuple_Type, &constants, &PyTuple_Type,
                          &results, &check->value_count, &check->number_count, &capsule,
                          &check->tensor_type, &check->parameter_type, &check->fallback))
        return 0;
    check->held = Py_NewRef(args);
    check->length = PyBytes_Size(code) / (Py_ssize_t)sizeof(Instruction);
    check->result_count = PyTuple_Size(results);
    check->code = PyMem_New(Instruction, check->length);
    check->constants = PyMem_New(PyObject *, PyTuple_Size(constants));
    check->results = PyMem_New(Py_ssize_t, check->result_count);
    if (!check->code || !check->constants || !check->results) return PyErr_NoMemory() != NULL;
    memcpy(check->code, PyBytes_AsString(code), check->length * sizeof(Instruction));
    for (Py_ssize_t i = 0; i < PyTuple_Size(constants); i++)
        check->constants[i] = PyTuple_GetItem(constants, i);
    for (Py_ssize_t i = 0; i < check->result_count; i++)
        check->results[i] = PyLong_AsSsize_t(PyTuple_GetItem(results, i));
    if ((check->view = view_function(capsule)) == NULL)
        PyErr_SetString(PyExc_ValueError, "the capsule is not DLPack's exchange API, version 1");
    return !PyErr_Occurred();
}

static PyObject *check_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self && !check_fill((Check *)self, args)) Py_CLEAR(self);
    return self;
}

/* Like a tuple it needs no tp_clear: any cycle through it also passes through a mutable object. */
static int check_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(type_of(self));
    Py_VISIT(((Check *)self)->held);
    return 0;
}

static void check_dealloc(PyObject *self) {
    Check *check = (Check *)self;
    PyObject *type = type_of(self);
    PyObject_GC_UnTrack(self);
    Py_XDECREF(check->held);
    PyMem_Free(check->code);
    PyMem_Free(check->constants);
    PyMem_Free(check->results);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

static PyObject *is_usable(PyObject *Py_UNUSED(module), PyObject *capsule) {
    return PyBool_FromLong(view_function(capsule) != NULL);
}

#define FAST(name) {#name, (PyCFunction)(void (*)(void))check_##name, METH_FASTCALL, NULL}
static PyMethodDef check_methods[] = {FAST(accept), FAST(judge), FAST(alone), {NULL, NULL, 0, NULL}};

static PyType_Slot check_slots[] = {
    {Py_tp_new, check_new},
    {Py_tp_dealloc, check_dealloc},
    {Py_tp_traverse, check_traverse},
    {Py_tp_methods, check_methods},
    {0, NULL},
};

static PyType_Spec check_spec = {
    "exportkit._contract.check.compiled.machine.Check", sizeof(Check), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, check_slots,
};

#define AS_CONSTANT(name)                                                                          \
    if (PyModule_AddIntConstant(module, #name, OP_##name) < 0) return -1;

static int fill_module(PyObject *module) {
    OPCODES(AS_CONSTANT)
    PyObject *type = PyType_FromSpec(&check_spec);
    int status = PyModule_AddObjectRef(module, "Check", type);
    Py_XDECREF(type);
    return status;
}

static PyMethodDef module_methods[] = {{"is_usable", is_usable, METH_O, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef_Slot module_slots[] = {{Py_mod_exec, fill_module}, {0, NULL}};
static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "machine", .m_methods = module_methods, .m_slots = module_slots,
};

PyMODINIT_FUNC PyInit_machine(void) { return PyModuleDef_Init(&definition); }
