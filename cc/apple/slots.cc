#include "apple/slots.h"

#include <algorithm>
#include <map>

#include "device/device.h"

namespace ane::apple {
namespace {

struct Axis {
  const char* extent;
  const char* stride;
};

// From the innermost outwards, after Width.
constexpr Axis kAxes[] = {{"Height", "RowStride"},
                          {"Channels", "PlaneStride"},
                          {"Depth", "DepthStride"},
                          {"Batches", "BatchStride"}};

// The compiler calls the output `y` "y@output".
std::string PortName(const std::string& symbol) { return symbol.substr(0, symbol.find('@')); }

// Returns the bytes that the engine needs for the tensor.
size_t CheckLayout(const ObjC& objc, Id entry, const mil::Port& port) {
  const auto read = [&](const char* key, int64_t absent) {
    return objc.Integer(objc.Lookup(entry, key), absent);
  };
  const auto expect = [&](const char* what, int64_t found, int64_t expected) {
    if (found == expected) return;
    throw std::invalid_argument("the engine lays out " + port.name + ", a " + mil::ToString(port.type) +
                                ", with " + what + " " + std::to_string(found) + " where we expect " +
                                std::to_string(expected));
  };
  const int64_t row_bytes = RowStrideBytes(port.type.columns(), mil::SizeBytes(port.type.dtype));
  expect("Width", read("Width", 1), port.type.columns());
  expect("Interleave", read("Interleave", 1), 1);
  int64_t rows = 1;
  for (const Axis& axis : kAxes) {
    const int64_t extent = read(axis.extent, 1);
    if (extent <= 1) continue;  // Its stride is never used.
    expect(axis.stride, read(axis.stride, 0), rows * row_bytes);
    rows *= extent;
  }
  expect("a row count of", rows, port.type.rows());
  return std::max(rows * row_bytes, read("Batches", 1) * read("BatchStride", 0));
}

std::vector<Slot> ReadSide(const ObjC& objc, Id live_list, Id symbol_table,
                           const std::vector<mil::Port>& ports) {
  std::map<std::string, Slot> live;
  for (Id entry : objc.Items(live_list)) {
    const std::string name = PortName(objc.Text(objc.Lookup(entry, "Symbol")));
    const auto port = std::find_if(ports.begin(), ports.end(), [&](const auto& p) { return p.name == name; });
    if (port == ports.end())
      throw std::invalid_argument("the engine expects an unknown tensor '" + name + "'");
    live[name] = {name, static_cast<size_t>(port - ports.begin()), CheckLayout(objc, entry, *port)};
  }

  // A request's indices point into the symbol table. Without one, there is only the reported order to go by.
  std::vector<Slot> slots;
  const std::vector<Id> symbols = objc.Items(symbol_table);
  if (symbols.empty()) {
    for (const auto& [name, slot] : live) slots.push_back(slot);
    return slots;
  }
  for (Id symbol : symbols) {
    const auto node = live.extract(PortName(objc.Text(symbol)));
    if (node.empty())
      throw std::invalid_argument("the engine gives no layout for '" + objc.Text(symbol) + "'");
    slots.push_back(node.mapped());
  }
  if (!live.empty())
    throw std::invalid_argument("the engine gives no index for '" + live.begin()->first + "'");
  return slots;
}

}  // namespace

Slots ReadSlots(const ObjC& objc, Id attributes, const mil::Signature& signature) {
  const std::vector<Id> functions = objc.Items(objc.Lookup(attributes, "NetworkStatusList"));
  if (functions.empty()) throw std::invalid_argument("the engine does not describe the program's layout");
  Id tables = objc.Lookup(attributes, "ANEFModelDescription");
  Slots slots{ReadSide(objc, objc.Lookup(functions[0], "LiveInputList"),
                       objc.Lookup(tables, "kANEFModelInputSymbolsArrayKey"), signature.inputs),
              ReadSide(objc, objc.Lookup(functions[0], "LiveOutputList"),
                       objc.Lookup(tables, "kANEFModelOutputSymbolsArrayKey"), signature.outputs)};
  if (slots.inputs.empty())
    throw std::invalid_argument("the engine cannot run a program that reads no input");
  if (slots.outputs.size() != signature.outputs.size()) {
    throw std::invalid_argument("the engine would write " + std::to_string(slots.outputs.size()) +
                                " of the " + std::to_string(signature.outputs.size()) + " outputs");
  }
  return slots;
}

}  // namespace ane::apple
