// Runs an op whose step is cached, with no Python frame. Any other call goes untouched to the op's Python entry.
//
// Only Python makes steps. What is done here has twins in Python, which are named, and the two must change together.
#include "dispatch.h"

#include <structmember.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <unordered_map>
#include <vector>

#include "dispatch_wrappers.h"
#include "notes.h"

namespace sharded {
namespace {

using namespace python;

bool is_configured = false;

// A call's values, and the key that `cached_entry` in dispatch/cache.py builds for one that writes nothing.
// Where a method returns false, the call is left to Python.
class Call {
 public:
  explicit Call(PyObject* values) : values(values) {}
  Call(const Call&) = delete;
  ~Call() {
    while (parts_count_) Py_DECREF(parts_[--parts_count_]);
    while (shards_count_) Py_DECREF(shards_[--shards_count_]);
  }

  bool build_key(PyObject* entry, PyObject* kwargs) {
    const Ref autocast = call(given.is_autocast_on) == Py_True ? call(given.autocast_state) : share(Py_False);
    if (!(add_unique(entry) && add_value(autocast) && add_unique(call(given.get_default_dtype)))) return false;
    Py_ssize_t position = 0;
    for (PyObject* keyword; kwargs && PyDict_Next(kwargs, &position, &keyword, nullptr);) {
      if (!add_value(keyword)) return false;
    }
    for (Py_ssize_t index = 0, count = PyTuple_Size(values); index < count; ++index) {
      if (!add_argument(PyTuple_GetItem(values, index))) return false;
    }
    return true;
  }

  uint64_t hash() const { return hash_; }
  size_t size() const { return shards_count_; }
  PyObject* shard(size_t slot) const { return shards_[slot]; }  // or the value itself, if it is no ShardedTensor

  std::vector<Ref> key() const {
    std::vector<Ref> key;
    for (size_t index = 0; index < parts_count_; ++index) key.push_back(share(parts_[index]));
    return key;
  }

  bool has_key(const std::vector<Ref>& key) const {
    if (key.size() != parts_count_) return false;
    for (size_t index = 0; index < parts_count_; ++index) {
      if (!equal(key[index], parts_[index])) return false;
    }
    return true;
  }

  PyObject* const values;

 private:
  bool add_argument(PyObject* value) {
    if (shards_count_ == kLongest) return false;
    if (type_of(value) != given.ShardedTensor) {
      shards_[shards_count_++] = Py_NewRef(value);
      return add_plain(value);
    }
    const Attributes tensor(value);
    const Ref local = tensor.find(given.local_field), form = tensor.find(given.form_field);
    if (local == Py_None || tensor.find(given.residual_field) != Py_None) return false;
    shards_[shards_count_++] = Py_NewRef(local);
    return add_unique(form, read(local, members.dtype)) && add_device(local);
  }

  // `_key` in dispatch/cache.py.
  bool add_plain(PyObject* value) {
    if (!add_unique(type_of(value))) return false;
    if (PyLong_CheckExact(value) || PyFloat_CheckExact(value) || value == Py_None) return add_value(value);
    if (is_tensor(value)) {
      return read(value, members.layout) == given.strided && read(value, members.is_nested) == Py_False &&
             add_value(read(value, members.shape)) && add_value(call_method(value, members.stride)) &&
             add_unique(read(value, members.dtype)) && add_device(value);
    }
    if (PyTuple_Check(value) || PyList_Check(value)) return add_items(Ref(PySequence_Tuple(value)));
    if (!PySlice_Check(value)) return add_value(value);
    return add_items(tuple_of(get(value, names.start), get(value, names.stop), get(value, names.step)));
  }

  bool add_items(PyObject* items) {
    const Py_ssize_t count = PyTuple_Size(items);
    if (!add_value(Ref(PyLong_FromSsize_t(count)))) return false;
    for (Py_ssize_t index = 0; index < count; ++index) {
      PyObject* item = PyTuple_GetItem(items, index);
      if (is_tensor(item) || !add_plain(item)) return false;
    }
    return true;
  }

  bool add_device(PyObject* tensor) {
    return read(tensor, members.is_cpu) == Py_True ? add_unique(Py_True) : add_value(read(tensor, members.device));
  }

  // For objects that equal only themselves, so that their address serves as their hash.
  template <class... Parts>
  bool add_unique(const Parts&... parts) {
    return (add(parts, reinterpret_cast<uintptr_t>(static_cast<PyObject*>(parts))) && ...);
  }

  bool add_value(PyObject* part) {
    const Py_hash_t hash = PyObject_Hash(part);
    if (hash != -1) return add(part, hash);
    if (!PyErr_ExceptionMatches(PyExc_TypeError)) throw PythonError{};
    PyErr_Clear();
    return false;
  }

  bool add(PyObject* part, uint64_t hash) {
    if (parts_count_ == kLongest) return false;
    parts_[parts_count_++] = Py_NewRef(part);
    hash_ = mixed(hash_, hash);
    return true;
  }

  static constexpr size_t kLongest = 96;  // which also ends the descent into a list that holds itself
  PyObject *parts_[kLongest], *shards_[kLongest];
  size_t parts_count_ = 0, shards_count_ = 0;
  uint64_t hash_ = 0;
};

std::vector<Ref> items_of(PyObject* sequence) {
  const Ref tuple(PySequence_Tuple(sequence));
  std::vector<Ref> items;
  for (Py_ssize_t index = 0; index < PyTuple_Size(tuple); ++index) items.push_back(share(PyTuple_GetItem(tuple, index)));
  return items;
}

// A step from the step cache. One with a recipe, from dispatch/local_step.py, is run here. Any other is called.
class Step {
 public:
  Step(const Call& call, PyObject* step) : key(call.key()), func_(share(step)) {
    const Ref recipe = python::call(given.recipe_of, step);
    if (recipe == Py_None) return;
    func_ = get(recipe, names.func);
    form_ = get(recipe, names.form);
    shape_ = get(form_, names.shape);
    constants_ = items_of(get(recipe, names.constants));
    keywords_ = items_of(get(recipe, names.keywords));
    remake_ = get(recipe, names.remake);
    bool fits = true;
    for (const Ref& slot : items_of(get(recipe, names.slots))) {
      slots_.push_back(PyLong_AsSize_t(slot));
      fits = fits && slots_.back() < call.size();
    }
    if (fits && !slots_.empty() && keywords_.size() <= slots_.size()) return;
    PyErr_SetString(PyExc_IndexError, "the slots of a recipe don't fit its call");
    throw PythonError{};
  }

  Ref run(const Call& call) const {
    if (!form_) return python::call(func_, call.values);
    const size_t positional = slots_.size() - keywords_.size();
    const Ref args(PyTuple_New(positional + constants_.size())), kwargs = keywords_.empty() ? Ref() : Ref(PyDict_New());
    for (size_t index = 0; index < positional; ++index) put(args, index, share(call.shard(slots_[index])));
    for (size_t index = 0; index < constants_.size(); ++index) put(args, positional + index, share(constants_[index]));
    for (size_t index = 0; index < keywords_.size(); ++index) {
      if (PyDict_SetItem(kwargs, keywords_[index], call.shard(slots_[positional + index]))) throw PythonError{};
    }
    const Ref local(PyObject_Call(func_, args, kwargs));
    if (remake_ == Py_None) return new_tensor(call_method(local, members.contiguous), form_, shape_);
    Ref view = new_tensor(local, form_, shape_);
    mark_as_view(view, PyTuple_GetItem(call.values, slots_[0]), remake_);
    return view;
  }

  const std::vector<Ref> key;

 private:
  Ref func_, form_, shape_, remake_;
  std::vector<size_t> slots_;
  std::vector<Ref> constants_, keywords_;
};

// By the hash of their keys. It is emptied with the step cache, but never freed, since Python may have ended by then.
// A call shares the step that it runs, as another thread may empty the table meanwhile.
using Steps = std::unordered_map<uint64_t, std::shared_ptr<const Step>>;
Steps& known_steps = *new Steps;

std::shared_ptr<const Step> find_step(const Call& call) {
  if (const auto found = known_steps.find(call.hash()); found != known_steps.end()) {
    if (auto step = found->second; call.has_key(step->key)) return step;
  }
  std::vector<Ref> parts = call.key();
  const Ref key(PyTuple_New(parts.size()));
  for (size_t index = 0; index < parts.size(); ++index) put(key, index, std::move(parts[index]));
  PyObject* cached = PyDict_GetItemWithError(given.step_cache, key);
  if (!cached && PyErr_Occurred()) throw PythonError{};
  if (!cached) return nullptr;
  const auto step = std::make_shared<const Step>(call, share(cached));
  const auto replaced = std::exchange(known_steps[call.hash()], step);  // freed only once the table is in order
  return step;
}

// `is_recording` in tensor/autograd.py.
bool needs_autograd(PyObject* values) {
  if (call(given.is_grad_enabled) == Py_False) return false;
  return Ref(PyObject_Call(given.any_requires_grad, values, nullptr)) != Py_False;
}

// The positional arguments followed by the keyword arguments' values, as steps take them.
Ref values_of(PyObject* args, PyObject* kwargs) {
  if (!kwargs) return share(args);
  const Py_ssize_t count = PyTuple_Size(args);
  Ref values(PyTuple_New(count + PyDict_Size(kwargs)));
  Py_ssize_t filled = 0, position = 0;
  for (; filled < count; ++filled) put(values, filled, share(PyTuple_GetItem(args, filled)));
  for (PyObject* value; PyDict_Next(kwargs, &position, nullptr, &value);) put(values, filled++, share(value));
  return values;
}

// The type, which stands in for a Python function: it binds as a method, takes attributes and has weak references.

struct FastEntry {
  PyObject_HEAD
  PyObject* entry;
  PyObject* op;  // if it is set, the call is noted under this name, and then goes to the entry
  int writes_first;
  PyObject* attributes;
  PyObject* weak_references;
};

FastEntry& fields(PyObject* self) { return *reinterpret_cast<FastEntry*>(self); }

PyObject* entry_call(PyObject* self, PyObject* args, PyObject* kwargs) try {
  PyObject* entry = fields(self).entry;
  if (fields(self).op) return note_and_call(entry, fields(self).op, fields(self).writes_first, args, kwargs);
  const Ref values = values_of(args, kwargs);
  Call call(values);
  const auto step = !needs_autograd(values) && call.build_key(entry, kwargs) ? find_step(call) : nullptr;
  return step ? step->run(call).release() : PyObject_Call(entry, args, kwargs);
} catch (const PythonError&) {
  return nullptr;
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
}

PyObject* entry_new(PyTypeObject* type, PyObject* args, PyObject*) {
  PyObject *entry, *op = nullptr;
  int writes_first = false;
  if (!PyArg_ParseTuple(args, "O|Up", &entry, &op, &writes_first)) return nullptr;
  if (!is_configured) return PyErr_Format(PyExc_RuntimeError, "configure_dispatch has not been called");
  PyObject* self = PyType_GenericAlloc(type, 0);
  if (!self) return nullptr;
  fields(self).entry = Py_NewRef(entry), fields(self).op = Py_XNewRef(op), fields(self).writes_first = writes_first;
  return self;
}

PyObject* entry_bind(PyObject* self, PyObject* instance, PyObject*) {
  if (!instance || instance == Py_None) return Py_NewRef(self);
  return PyObject_CallFunctionObjArgs(given.MethodType, self, instance, nullptr);
}

// A pickle or a copy is that of the Python entry.
PyObject* entry_reduce(PyObject* self, PyObject*) { return Py_BuildValue("O(O)", given.copy, fields(self).entry); }

// There is no `tp_clear`: a cycle through here also passes through a dict or a function, which can break it.
int entry_traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(type_of(self));
  Py_VISIT(fields(self).entry);
  Py_VISIT(fields(self).attributes);
  return 0;
}

void entry_dealloc(PyObject* self) {
  PyObject* type = type_of(self);
  PyObject_GC_UnTrack(self);
  if (fields(self).weak_references) PyObject_ClearWeakRefs(self);
  Py_XDECREF(fields(self).entry);
  Py_XDECREF(fields(self).op);
  Py_XDECREF(fields(self).attributes);
  PyObject_GC_Del(self);
  Py_DECREF(type);
}

PyMemberDef entry_members[] = {
    {"__dictoffset__", T_PYSSIZET, offsetof(FastEntry, attributes), READONLY, nullptr},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(FastEntry, weak_references), READONLY, nullptr},
    {},
};
PyGetSetDef entry_properties[] = {{"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr}, {}};
PyMethodDef entry_methods[] = {{"__reduce__", entry_reduce, METH_NOARGS, nullptr}, {}};

PyType_Slot entry_slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(entry_new)},
    {Py_tp_call, reinterpret_cast<void*>(entry_call)},
    {Py_tp_descr_get, reinterpret_cast<void*>(entry_bind)},
    {Py_tp_traverse, reinterpret_cast<void*>(entry_traverse)},
    {Py_tp_dealloc, reinterpret_cast<void*>(entry_dealloc)},
    {Py_tp_members, entry_members},
    {Py_tp_getset, entry_properties},
    {Py_tp_methods, entry_methods},
    {},
};

constexpr unsigned kFlags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_IMMUTABLETYPE;
PyType_Spec entry_spec = {"sharded.kernels._cpu.FastEntry", sizeof(FastEntry), 0, kFlags, entry_slots};

PyObject* configure_dispatch(PyObject*, PyObject* objects) try {
  take_given(objects);
  is_configured = true;
  Py_RETURN_NONE;
} catch (const PythonError&) {
  return nullptr;
}

PyObject* forget_steps(PyObject*, PyObject*) {
  Steps forgotten;  // freeing a step may run Python code, which must find the table in order
  forgotten.swap(known_steps);
  Py_RETURN_NONE;
}

// `function(*args, **kwargs)`, without the copy of `kwargs` that Python makes.
PyObject* apply(PyObject*, PyObject* const* arguments, Py_ssize_t count) try {
  if (count != 3) return PyErr_Format(PyExc_TypeError, "apply takes a function, args and kwargs");
  PyObject *function = arguments[0], *args = arguments[1], *kwargs = arguments[2];
  if (kwargs != Py_None && !PyDict_Check(kwargs)) return PyErr_Format(PyExc_TypeError, "kwargs must be a dict or None");
  return PyObject_Call(function, Ref(PySequence_Tuple(args)), kwargs == Py_None ? nullptr : kwargs);
} catch (const PythonError&) {
  return nullptr;
}

PyObject* wrap(PyObject*, PyObject* const* arguments, Py_ssize_t count) try {
  if (count != 2 || !is_configured) return PyErr_Format(PyExc_TypeError, "wrap takes a shard and a form, after configure_dispatch");
  return new_tensor(arguments[0], arguments[1], get(arguments[1], names.shape)).release();
} catch (const PythonError&) {
  return nullptr;
}

PyMethodDef functions[] = {
    {"wrap", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(wrap)), METH_FASTCALL, "wrap(local, form)"},
    {"configure_dispatch", configure_dispatch, METH_O, "configure_dispatch(objects_by_name)"},
    {"forget_steps", forget_steps, METH_NOARGS, "Drops the steps that were taken from the step cache."},
    {"apply", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(apply)), METH_FASTCALL, "apply(function, args, kwargs)"},
    {},
};

}  // namespace

int add_dispatch(PyObject* module) try {
  if (PyModule_AddFunctions(module, functions)) return -1;
  return PyModule_AddObjectRef(module, "FastEntry", Ref(PyType_FromSpec(&entry_spec)));
} catch (const PythonError&) {
  return -1;
}

}  // namespace sharded
