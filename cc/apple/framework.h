// Everything that we use of the private AppleNeuralEngine framework.
#pragma once

#include <string>

#include "apple/io_surface.h"
#include "apple/objc.h"
#include "apple/system.h"

namespace ane::apple {

// Construct it inside ObjC::Run. That throws std::runtime_error if anything below is missing or has changed.
struct Framework {
  Framework(const ObjC& objc, const std::string& root)
      : objc(objc), library(Library::Framework(root, "PrivateFrameworks", "AppleNeuralEngine")) {}

  static constexpr const char* kModel = "_ANEInMemoryModel";

  const ObjC& objc;
  Library library;

  Method<Id(Id text, Id weights, Id options)> new_descriptor{objc, "_ANEInMemoryModelDescriptor",
                                                             "+modelWithMILText:weights:optionsPlist:"};
  Method<Id(Id descriptor)> new_model{objc, kModel, "+inMemoryModelWithDescriptor:"};
  Method<Id()> identifier{objc, kModel, "-hexStringIdentifier"};
  Method<Bool()> is_compiled{objc, kModel, "-compiledModelExists"};
  Method<void()> purge{objc, kModel, "-purgeCompiledModel"};
  Method<Bool(unsigned qos, Id options, Id* error)> compile{objc, kModel, "-compileWithQoS:options:error:"};
  Method<Bool(unsigned qos, Id options, Id* error)> load{objc, kModel, "-loadWithQoS:options:error:"};
  Method<Id()> attributes{objc, kModel, "-modelAttributes"};
  Method<Bool(unsigned qos, Id options, Id request, Id* error)> evaluate{
      objc, kModel, "-evaluateWithQoS:options:request:error:"};
  Method<Bool(unsigned qos, Id* error)> unload{objc, kModel, "-unloadWithQoS:error:"};

  Method<Id(IOSurfaceRef)> wrap_surface{objc, "_ANEIOSurfaceObject", "+objectWithIOSurface:"};
  Method<Id(Id inputs, Id input_indices, Id outputs, Id output_indices, Id weights, Id statistics,
            Id procedure)>
      new_request{
          objc, "_ANERequest",
          "+requestWithInputs:inputIndices:outputs:outputIndices:weightsBuffer:perfStats:procedureIndex:"};
};

}  // namespace ane::apple
