#pragma once

#include <string>

#include "mil/ir.h"

// An engine knows more operations than our emulator. The stand-in knows `relu`, by rewriting it.
std::string WithoutRelu(std::string mil);

// The program as a healthy engine might compute it that differs from our emulator in the last bits.
// `noise` moves the result of every operation that is not reported to round correctly by up to 2 ulp.
// `other_knots` computes each tabulated activation through another table, or at another spacing.
ane::mil::Program Perturb(const ane::mil::Program& program, bool noise, bool other_knots);
