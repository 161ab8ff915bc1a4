// Gives each op the Python line and module that called it. They travel as further lines of its inputs' text, so
// records are no larger and a run without them pays nothing.
#pragma once

#include <ATen/record_function.h>

#include <array>
#include <atomic>
#include <cstring>
#include <string>

#include "frames.h"
#include "inputs.hpp"

namespace optap {

inline optap_text intern_inputs_and_site(const char* op, const c10::ArrayRef<const c10::IValue>* inputs,
                                         optap_site site, const at::RecordFunction* function = nullptr,
                                         uint64_t salt = 0) {
    bool with_values = inputs && values_matter(op, inputs->size());
    uint64_t hash = inputs ? hash_inputs(*inputs, with_values) + salt : 0;
    for (const optap_label* label : {site.module, site.line}) hash = optap_hash_step(hash, label ? label->hash : 0);
    if (optap_text text = optap_find_text(hash)) return text;
    if (function && inputs) {
        c10::ArrayRef<const c10::IValue> own = *inputs;
        if (cut_to_own_inputs(*function, own)) return intern_inputs_and_site(op, &own, site, nullptr, own_inputs_salt);
    }
    std::string place = "\n";
    place.append(site.module ? site.module->text : "\n").append("\n").append(site.line ? site.line->text : "");
    size_t room = OPTAP_MAX_TEXT_BYTES - place.size();
    std::string text = (inputs ? spell_inputs_within(room, *inputs, with_values) : "\n\n") + place;
    return optap_define_text(hash, text.data(), text.size());
}

// The sites of the latest forward ops, by thread and autograd sequence number.
class ForwardSites {
  public:
    // Ops that make no node share a number with the next that does, and that one comes last.
    void remember(uint64_t thread, int64_t sequence, optap_site site) {
        Entry& entry = entry_for(thread, sequence);
        entry.line.store(site.line, std::memory_order_release);
        entry.module.store(site.module, std::memory_order_release);
        entry.check.store(check_for(thread, sequence, site), std::memory_order_release);
    }

    bool recall(uint64_t thread, int64_t sequence, optap_site& site) {
        Entry& entry = entry_for(thread, sequence);
        optap_site found{entry.line.load(), entry.module.load()};
        if (entry.check.load() != check_for(thread, sequence, found)) return false;
        site = found;
        return true;
    }

  private:
    struct Entry {
        std::atomic<const optap_label*> line, module;
        std::atomic<uint64_t> check;  // so that an entry that is reused or half written matches nothing
    };

    Entry& entry_for(uint64_t thread, int64_t sequence) {
        return entries_[(optap_hash_step(0, thread) + sequence) % entries_.size()];
    }

    static uint64_t check_for(uint64_t thread, int64_t sequence, optap_site site) {
        uint64_t hash = optap_hash_step(optap_hash_step(0, thread), sequence);
        return optap_hash_step(optap_hash_step(hash, reinterpret_cast<uintptr_t>(site.line)),
                               reinterpret_cast<uintptr_t>(site.module));
    }

    std::array<Entry, 1 << 18> entries_;
};

inline ForwardSites forward_sites;

// One thread's open ops. An op that no Python code stands between it and its parent has the parent's site.
class OpenSites {
  public:
    struct Op {
        const at::RecordFunction* function;
        optap_position position;
        optap_site site;
        optap_scope* scope;
        bool evaluates_node;
    };

    Op describe(const at::RecordFunction& function, const char* name, optap_site_finder* find, bool with_shapes) {
        Op* parent = depth_ ? &ops_[depth_ - 1] : nullptr;
        Op op{&function, parent ? parent->position : optap_position{}, parent ? parent->site : optap_site{}, nullptr,
              !std::strncmp(name, "autograd::engine::", 18)};
        find(&op.position, &op.site);
        if (function.seqNr() < 0) return op;
        if (function.scope() != at::RecordScope::BACKWARD_FUNCTION) {
            forward_sites.remember(function.threadId(), function.seqNr(), op.site);
        } else if (forward_sites.recall(function.forwardThreadId(), function.seqNr(), op.site) && parent &&
                   parent->evaluates_node) {
            // The engine's op around the node has no sequence number, and goes on to sum the node's gradients.
            c10::ArrayRef<const c10::IValue> none;
            parent->site = op.site;
            if (optap_text text = intern_inputs_and_site("", with_shapes ? &none : nullptr, op.site))
                optap_set_inputs(parent->scope, text);
        }
        return op;
    }

    optap_site innermost() const { return depth_ ? ops_[depth_ - 1].site : optap_site{}; }

    void enter(const Op& op) {
        if (depth_ < ops_.size()) ops_[depth_++] = op;
    }

    void leave(const at::RecordFunction& function) {
        for (size_t depth = depth_; depth--;) {
            if (ops_[depth].function != &function) continue;
            depth_ = depth;
            return;
        }
    }

  private:
    std::array<Op, 64> ops_;
    size_t depth_;
};

inline thread_local OpenSites open_sites;

}  // namespace optap
